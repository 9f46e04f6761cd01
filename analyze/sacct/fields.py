"""Turns sacct's text fields into typed columns. A missing column or value becomes null."""

import time
from collections.abc import Callable

import polars as pl

from keepstep.analyze.sacct.columns import JOB_ID, STATE, USED
from keepstep.errors import InputError

_NO_VALUE = ["", "Unknown", "None", "INVALID"]
_QUARTER_HOUR_S = 900  # every time zone changes its offset on one
_LAST_INSTANT = 32_503_680_000  # the year 3000
_TIME_HELP = "a time like 2025-01-31T09:30:00, or epoch seconds (SLURM_TIME_FORMAT=%s)"

# (text column, typed column, its name for people, what it should hold)
_CHECKS = (
    ("jobid", "job_id", "JobID", "a job id"),
    ("state_text", "state", "State", "a job state"),
    ("submit_text", "submit", "Submit", _TIME_HELP),
    ("start_text", "start", "Start", _TIME_HELP),
    ("end_text", "end", "End", _TIME_HELP),
    ("elapsedraw", "elapsed_s", "ElapsedRaw", "a whole number of seconds"),
    ("elapsed", "elapsed_s", "Elapsed", "a duration like 1-02:03:04"),
    ("nnodes", "nodes", "NNodes", "a number of nodes"),
)


def convert(text: pl.DataFrame, source: str) -> tuple[pl.DataFrame, list[tuple[int, str]]]:
    """The typed rows, and (line, why) of those that cannot be read."""
    text = _tidy(text)
    job_id = pl.when(pl.col("jobid").str.contains(f"^{JOB_ID}$")).then(pl.col("jobid"))
    id_parts = job_id.str.replace("...", "~", literal=True).str.splitn(".", 2)
    exit_parts = pl.col("exitcode").str.splitn(":", 2)
    rows = text.with_columns(
        *(_instants(text[f"{name}_text"]).alias(name) for name in ("submit", "start", "end")),
        job_id=id_parts.struct.field("field_0").str.replace("~", "...", literal=True),
        step=id_parts.struct.field("field_1"),
        state=_by_value(text["state_text"], _state),
        exit_code=_whole(exit_parts.struct.field("field_0")),
        signal=_whole(exit_parts.struct.field("field_1")),
        elapsed_s=_whole(pl.col("elapsedraw")).fill_null(_by_value(text["elapsed"], _clock_s)),
        limit_s=(_whole(pl.col("timelimitraw")) * 60).fill_null(
            _by_value(text["timelimit"], _clock_s)
        ),
        nodes=pl.coalesce(
            _by_value(text["nnodes"], _nodes),
            _by_value(text["alloctres"], _tres_nodes),
        ),
        gpus=_by_value(text["alloctres"], _gpus),
    )
    unreadable = _unreadable(rows)
    if 2 * len(unreadable) > rows.height:
        line, why = unreadable[0]
        raise InputError(f"{source}, line {line}: {why}")
    if unreadable:
        rows = rows.filter(~pl.col("line").is_in([line for line, _ in unreadable]))
    return rows.select(
        *("line", "cluster", "job_id", "step", "state", "exit_code", "signal", "comment"),
        *("submit", "start", "end", "elapsed_s", "limit_s", "nodes", "gpus"),
        raw_id="jobidraw",
        name="jobname",
        node="failednode",
        unplaced=pl.col("nodelist").eq_missing("None assigned"),
    ), unreadable


def _tidy(text: pl.DataFrame) -> pl.DataFrame:
    """Every known column, without padding, repeated headers or empty rows."""
    present = [name for name in USED if name in text.columns]
    stripped = {name: pl.col(name).str.strip_chars() for name in present}
    text = text.with_columns(
        *(pl.when(value != "").then(value).alias(name) for name, value in stripped.items()),
        *(pl.lit(None, pl.String).alias(name) for name in USED if name not in present),
    ).with_columns(
        jobid=pl.coalesce("jobid", "jobidraw"), nnodes=pl.coalesce("nnodes", "allocnodes")
    )
    is_header = pl.col("state").is_in(["State", "state", "STATE"]).fill_null(False)
    is_empty = pl.all_horizontal(pl.col(present).is_null())
    if text.select((is_header | is_empty).any()).item():
        text = text.filter(~is_header & ~is_empty)
    return text.rename({name: f"{name}_text" for name in ("state", "submit", "start", "end")})


def _unreadable(rows: pl.DataFrame) -> list[tuple[int, str]]:
    found: dict[int, str] = {}
    for raw, typed, label, wanted in _CHECKS:
        is_bad = pl.col(typed).is_null()
        if typed not in ("job_id", "state"):
            is_bad &= ~pl.col(raw).is_in(_NO_VALUE)
        for line, value in rows.lazy().filter(is_bad).select("line", raw).collect().iter_rows():
            found.setdefault(line, f"{label} is {(value or '')[:40]!r}, which is not {wanted}")
    return sorted(found.items())


def _by_value(column: pl.Series, parse: Callable[[pl.Expr], pl.Expr]) -> pl.Series:
    """Parses each distinct value once: these columns repeat a few values many times."""
    values = column.drop_nulls().unique().to_frame("text")
    parsed = values.with_columns(value=parse(pl.col("text")))
    return column.to_frame("text").join(parsed, "text", "left", maintain_order="left")["value"]


def _whole(text: pl.Expr) -> pl.Expr:
    return text.cast(pl.UInt32, strict=False).cast(pl.Int64)


def _state(text: pl.Expr) -> pl.Expr:
    return pl.when(text.str.contains(f"^{STATE}$")).then(text.str.extract("^([A-Z_]+)"))


def _clock_s(text: pl.Expr) -> pl.Expr:
    """[[D-]HH:]MM:SS. Words such as UNLIMITED give null."""
    shape = r"^(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)(?:\.\d+)?$"
    days, hours, minutes, seconds = (_whole(text.str.extract(shape, i)) for i in range(1, 5))
    return days.fill_null(0) * 86400 + hours.fill_null(0) * 3600 + minutes * 60 + seconds


def _nodes(text: pl.Expr) -> pl.Expr:
    """Without --noconvert, sacct prints 2,048 nodes as 2K."""
    kilo = text.str.extract(r"^(\d{1,4}(?:\.\d+)?)K$").cast(pl.Float64, strict=False)
    return _whole(text).fill_null((kilo * 1024).round().cast(pl.Int64))


def _tres_nodes(text: pl.Expr) -> pl.Expr:
    return _nodes(text.str.extract(r"(?:^|,)node=([^,]+)"))


def _gpus(text: pl.Expr) -> pl.Expr:
    """`gres/gpu` already counts the GPUs that `gres/gpu:TYPE` lists again."""
    typed = text.str.extract_all(r"gres/gpu:[^=,]+=\d+").list.eval(
        _whole(pl.element().str.extract(r"(\d+)$"))
    )
    return _whole(text.str.extract(r"gres/gpu=(\d+)")).fill_null(typed.list.sum())


def _instants(text: pl.Series) -> pl.Series:
    """Epoch seconds. sacct prints no offset, so a bare time is in this machine's zone."""
    instants = text.cast(pl.Int64, strict=False)
    for parse in (_local, _with_offset):
        rest = text.filter(instants.is_null())
        if rest.drop_nulls().is_in(_NO_VALUE).all():
            break
        instants = instants.fill_null(parse(text))
    return instants.set(~instants.is_between(0, _LAST_INSTANT).fill_null(True), None)


def _local(text: pl.Series) -> pl.Series:
    iso = text.str.replace(" ", "T", literal=True)
    on_the_wall = iso.str.to_datetime("%Y-%m-%dT%H:%M:%S", strict=False, cache=False).dt.epoch("s")
    quarters = on_the_wall // _QUARTER_HOUR_S * _QUARTER_HOUR_S
    offsets = {
        quarter: int(time.mktime((*time.gmtime(quarter)[:8], -1))) - quarter
        for quarter in quarters.drop_nulls().unique()
        if 0 <= quarter <= _LAST_INSTANT
    }
    if not offsets:
        return on_the_wall
    return on_the_wall + quarters.replace_strict(offsets, default=None, return_dtype=pl.Int64)


def _with_offset(text: pl.Series) -> pl.Series:
    iso = text.str.replace(" ", "T", literal=True).str.replace("Z$", "+00:00")
    return iso.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%z", strict=False).dt.epoch("s")
