"""Says why each attempt ended, from its state, its comment and its steps."""

import signal

import polars as pl

from keepstep.events.types import Cause

UNFINISHED = ["PENDING", "RUNNING", "SUSPENDED", "CONFIGURING", "COMPLETING", "STOPPED"]

# Slurm's own verdicts, which nothing overrules.
_BY_STATE = {
    "NODE_FAIL": Cause.NODE_FAILURE,
    "BOOT_FAIL": Cause.NODE_FAILURE,
    "OUT_OF_MEMORY": Cause.OUT_OF_MEMORY,
    "TIMEOUT": Cause.TIME_LIMIT,
    "DEADLINE": Cause.TIME_LIMIT,
    "PREEMPTED": Cause.PREEMPTED,
    "CANCELLED": Cause.CANCELLED,
}
_PLANNED = (Cause.COMPLETED, Cause.CANCELLED, Cause.TIME_LIMIT, Cause.PREEMPTED)
_SUPERVISOR_STEPS = ["keepstep-agent", "keepstep-ranks"]

# What Slurm sends to the steps that are left when a job ends for any reason. Up to 24.11, a
# shell's 128 + N prints as N.
_CLEAN_UP_SIGNALS = [int(signal.SIGKILL), int(signal.SIGTERM)]
_CLEAN_UP_CODES = [*_CLEAN_UP_SIGNALS, *(128 + number for number in _CLEAN_UP_SIGNALS)]
_TRY_AGAIN = 75  # EX_TEMPFAIL, the usual way to ask for a requeue


def summarize_steps(steps: pl.DataFrame) -> pl.DataFrame:
    """For each attempt, what `classify` needs of its steps, which are in the order of the dump."""
    is_ours = pl.col("name").is_in(_SUPERVISOR_STEPS)
    whole = steps.group_by("attempt").agg(
        first_step_start=pl.col("start").min(),
        supervised=is_ours.any(),
        batch_out_of_memory=((pl.col("step") == "batch") & (pl.col("state") == "OUT_OF_MEMORY")).any(),
    )
    # The supervisor's steps are killed in healthy runs too. Of the user's, only the last one
    # bears on the end: the script outlived the others.
    last = (
        steps.filter(pl.col("step").str.contains(r"^\d") & ~is_ours.fill_null(False))
        .unique("attempt", keep="last")
        .select(
            "attempt",
            last_step="step",
            step_state="state",
            step_exit_code="exit_code",
            step_signal="signal",
        )
    )
    return whole.join(last, "attempt", "left")


def classify(attempts: pl.DataFrame) -> pl.DataFrame:
    """Adds `cause`, `planned` and `evidence`. Each job's attempts must be adjacent and in order."""
    rules = _rules()
    cause = pl.coalesce(pl.when(applies).then(cause) for applies, cause, _ in rules)
    evidence = pl.coalesce(pl.when(applies).then(evidence) for applies, _, evidence in rules)
    has_ended = ~pl.col("state").is_in(UNFINISHED)
    decided = attempts.with_columns(
        cause=pl.when(has_ended).then(cause.fill_null(Cause.UNKNOWN.value)),
        evidence=pl.when(has_ended).then(
            pl.format("sacct: {}{}", "state", evidence.fill_null(", with no sign of why"))
        ),
    )
    is_planned = pl.col("cause").is_in([cause.value for cause in _PLANNED])
    return decided.with_columns(
        planned=pl.when(pl.col("cause") != Cause.UNKNOWN.value).then(is_planned)
    )


def _rules() -> list[tuple[pl.Expr, pl.Expr, pl.Expr]]:
    """(when it applies, the cause, the evidence after the state). The first that applies wins."""
    state, step_state = pl.col("state"), pl.col("step_state")
    verdict = state.replace_strict(
        {name: cause.value for name, cause in _BY_STATE.items()},
        default=None,
        return_dtype=pl.String,
    )
    noted = pl.col("comment").str.extract(f"^keepstep:({'|'.join(Cause)})$")
    # A comment outlives a requeue until the next supervisor resets it, if one gets that far.
    inherited = (
        pl.col("job").eq_missing(pl.col("job").shift())
        & pl.col("comment").eq_missing(pl.col("comment").shift())
        & pl.col("supervised").shift().eq_missing(True)
        & pl.col("supervised").eq_missing(False)
    )
    requeued = state == "REQUEUED"
    # RequeueExit leaves its code on the job: the step asked for the requeue.
    asked = requeued & ((pl.col("exit_code") > 0) | (pl.col("step_exit_code") == _TRY_AGAIN))
    step_crashed = (
        (step_state == "FAILED") & ~pl.col("step_exit_code").is_in(_CLEAN_UP_CODES).fill_null(False)
    ) | ((step_state == "CANCELLED") & ~pl.col("step_signal").is_in([0, *_CLEAN_UP_SIGNALS]))
    of_step = pl.format(", step {} {}", "last_step", "step_state")
    nothing = pl.lit("")

    def named(cause: Cause) -> pl.Expr:
        return pl.lit(cause.value)

    return [
        (verdict.is_not_null(), verdict, nothing),
        (noted.is_not_null() & ~inherited, noted, pl.format(", comment {}", "comment")),
        (step_state == "OUT_OF_MEMORY", named(Cause.OUT_OF_MEMORY), of_step),
        (pl.col("batch_out_of_memory"), named(Cause.OUT_OF_MEMORY), pl.lit(", batch step")),
        (step_state == "NODE_FAIL", named(Cause.NODE_FAILURE), of_step),
        (
            pl.col("shrank") & (state != "COMPLETED"),
            named(Cause.NODE_FAILURE),
            pl.lit(", after losing a node"),
        ),
        # Up to 24.11, a requeue at the time limit hides the TIMEOUT.
        (
            requeued & (pl.col("limit_s") > 0) & (pl.col("elapsed_s") >= pl.col("limit_s")),
            named(Cause.TIME_LIMIT),
            pl.lit(", past its time limit"),
        ),
        (step_crashed & ~asked.fill_null(False), named(Cause.CRASH), of_step),
        (state == "FAILED", named(Cause.CRASH), nothing),
        (state == "COMPLETED", named(Cause.COMPLETED), nothing),
    ]
