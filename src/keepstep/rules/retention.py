"""Which checkpoints to keep."""

from collections.abc import Sequence

from keepstep.config.policy import Interval
from keepstep.wire.messages import Checkpoint

KEEP_QUARANTINED = 3


def retained(live: Sequence[Checkpoint], keep: int, every: Interval | None) -> list[Checkpoint]:
    """The last `keep`, the pinned ones, and the first in each period of `every`. Oldest first."""
    kept, periods = [], set()
    for index, checkpoint in enumerate(live):
        period = _period(checkpoint, every)
        opens_period = period > 0 and period not in periods
        periods.add(period)
        if opens_period or checkpoint.pinned or index >= len(live) - keep:
            kept.append(checkpoint)
    return kept


def _period(checkpoint: Checkpoint, every: Interval | None) -> int:
    # Periods are fixed in advance, so that deleting one checkpoint never changes another's fate.
    if every and every.steps:
        return checkpoint.step // every.steps
    if every and every.seconds:
        return int(checkpoint.at // every.seconds)
    return 0


def retained_in_quarantine(quarantined: Sequence[Checkpoint]) -> list[Checkpoint]:
    return retained(quarantined, KEEP_QUARANTINED, None)
