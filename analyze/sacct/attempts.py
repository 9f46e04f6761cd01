"""Folds sacct's rows into attempts: one for each time that a job was queued to run.

Attempts of a requeued job share its id, and rows of different jobs interleave, but a step always
follows its own attempt's row. Rows are sorted by job once, so that neighbours can be compared.
"""

import re
from collections.abc import Callable

import polars as pl

from keepstep.analyze.sacct import causes
from keepstep.units import count

_SLACK_S = 2  # Slurm stamps a job and its steps on different hosts
_SAME_JOB = pl.col("job").eq_missing(pl.col("job").shift())


def fold(rows: pl.DataFrame, warn: Callable[[str], None]) -> pl.DataFrame:
    """One row for each attempt, in the order of the dump.

    Columns: job_id, raw_id, cluster, name, state, submit, start, end (epoch seconds), elapsed_s,
    nodes, gpus, node_s, tasks, cause, planned, evidence, and the failed node if Slurm named one.
    """
    rows = rows.with_columns(job=pl.col("line").min().over("cluster", "job_id"))
    is_step = pl.col("step").is_not_null()
    records = _number_records(rows.filter(~is_step))
    distinct = _number_attempts(_without_duplicates(records, warn))
    attempts = _merge_resized(distinct)
    owners = records.select("job", "line", "record").join(
        distinct.select("record", "attempt"), "record"
    )
    steps = _attach(rows.filter(is_step), owners, attempts, warn)
    attempts = attempts.join(causes.summarize_steps(steps), "attempt", "left")
    attempts = causes.classify(_settle_times(attempts).sort("job", "order"))
    return attempts.sort("attempt").select(
        *("job_id", "raw_id", "cluster", "name", "state", "submit", "start", "end", "elapsed_s"),
        *("nodes", "gpus", "node_s", "cause", "planned", "evidence", "node"),
        tasks=_tasks(attempts),
    )


def _number_records(records: pl.DataFrame) -> pl.DataFrame:
    """Rows that describe the same record, as overlapping dumps give, get the same number."""
    unless_started = (
        pl.when(pl.col("start").is_null()).then(pl.col(name)).alias(f"{name}_key")
        for name in ("state", "end", "elapsed_s", "exit_code", "signal")
    )
    first_line = pl.col("line").min().over("job", "submit", "start", "nodes", *unless_started)
    return records.with_columns(record=first_line)


def _without_duplicates(records: pl.DataFrame, warn: Callable[[str], None]) -> pl.DataFrame:
    repeats = records.filter(pl.col("line") != pl.col("record"))
    if repeats.is_empty():
        return records
    undated = repeats.filter(pl.all_horizontal(pl.col("submit", "start", "end").is_null()))
    if not undated.is_empty():
        warn(
            f"{count(undated.height, 'row')} repeated an earlier one and counted once, the first "
            f"on line {undated['line'][0]}; add the Start column to tell such attempts apart"
        )
    # The copy that knows most wins: one that has ended, then the one that ran longest.
    has_ended = ~pl.col("state").is_in(causes.UNFINISHED)
    return records.sort(has_ended, "elapsed_s", "line").unique("record", keep="last")


def _number_attempts(records: pl.DataFrame) -> pl.DataFrame:
    """A job that loses or gains a node goes on in a new record, within the same attempt."""
    gap_s = (pl.col("start") - pl.col("end").shift()).abs().fill_null(0)
    goes_on = _SAME_JOB & pl.col("state").shift().eq_missing("RESIZING") & (gap_s <= _SLACK_S)
    return (
        records.sort("job", pl.coalesce("start", "end", "submit"), "record", nulls_last=True)
        .with_row_index("order")
        .with_columns(attempt=pl.when(~goes_on).then("record").forward_fill())
    )


def _merge_resized(records: pl.DataFrame) -> pl.DataFrame:
    elapsed_s = pl.coalesce("elapsed_s", pl.col("end") - pl.col("start"))
    elapsed_s = pl.when(elapsed_s >= 0).then(elapsed_s)
    records = records.with_columns(elapsed_s=elapsed_s, node_s=elapsed_s * pl.col("nodes"))
    from_first = ("job", "order", "job_id", "raw_id", "cluster", "name", "submit", "start")
    from_last = ("state", "end", "exit_code", "signal", "comment", "limit_s", "node", "unplaced")
    return records.group_by("attempt").agg(
        pl.col(*from_first, "nodes", "gpus").first(),
        pl.col(from_last).last(),
        *(
            pl.when(pl.col(name).null_count() == 0).then(pl.col(name).sum()).alias(name)
            for name in ("elapsed_s", "node_s")
        ),
        shrank=pl.col("nodes").last() < pl.col("nodes").first(),
    )


def _attach(
    steps: pl.DataFrame, owners: pl.DataFrame, attempts: pl.DataFrame, warn: Callable[[str], None]
) -> pl.DataFrame:
    """The steps, each with its `attempt`. Those of an attempt that has no row are reported."""
    marks = pl.concat([owners.drop("record"), steps.select("job", "line")], how="diagonal")
    owner = pl.when(pl.col("attempt").is_not_null()).then("job").forward_fill()
    marks = marks.sort("job", "line").select(
        "line", attempt=pl.when(owner == pl.col("job")).then(pl.col("attempt").forward_fill())
    )
    spans = attempts.select("attempt", first="start", last="end")
    steps = steps.join(marks, "line", maintain_order="left").join(
        spans, "attempt", "left", maintain_order="left"
    )
    outside = (pl.col("start") < pl.col("first") - _SLACK_S) | (
        pl.col("start") > pl.col("last") + _SLACK_S
    )
    is_stray = pl.col("attempt").is_null() | outside.fill_null(False)
    strays = steps.filter(is_stray)
    if strays.is_empty():
        return steps
    warn(
        f"left out {count(strays.height, 'step')} of attempts that have no row of their own, "
        f"the first on line {strays['line'][0]}; sacct hides earlier attempts without --duplicates"
    )
    return steps.filter(~is_stray)


def _settle_times(attempts: pl.DataFrame) -> pl.DataFrame:
    # An update just after a requeue wipes Start, and then only the steps show that the job ran.
    # And 22.05 gives a Start to a job that was cancelled in the queue.
    wiped = pl.col("start").is_null() & (pl.col("first_step_start") <= pl.col("end"))
    ran_s = pl.col("end") - pl.col("first_step_start")
    never_placed = pl.col("unplaced") & pl.col("elapsed_s").eq_missing(0)
    return attempts.with_columns(
        start=pl.when(wiped).then("first_step_start").when(~never_placed).then("start"),
        elapsed_s=pl.when(wiped).then(ran_s).otherwise("elapsed_s"),
        node_s=pl.when(wiped).then(ran_s * pl.col("nodes")).otherwise("node_s"),
    )


def _tasks(attempts: pl.DataFrame) -> pl.Expr:
    ranges = attempts["job_id"].filter(attempts["job_id"].str.contains("[", literal=True))
    if ranges.is_empty():
        return pl.lit(1, pl.Int64)
    counts = {job_id: _count_tasks(job_id) for job_id in ranges.unique()}
    return pl.col("job_id").replace_strict(counts, default=1, return_dtype=pl.Int64)


def _count_tasks(job_id: str) -> int | None:
    """`81_[0-9:3,20%4]` has five. None if sacct cut the list short."""
    listed = job_id.partition("[")[2]
    if not listed.endswith("]"):
        return None
    total = 0
    for part in listed[:-1].partition("%")[0].split(","):
        if not (match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", part)):
            return None
        first, last, stride = match.groups()
        total += len(range(int(first), int(last or first) + 1, int(stride or 1)))
    return total
