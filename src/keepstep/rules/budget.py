"""How much failure a run may spend without getting anywhere."""

from keepstep.config.policy import Policy
from keepstep.rules.memory import Memory
from keepstep.units import count

_MAX_PAUSE_S = 10.0


def exhausted(policy: Policy, memory: Memory) -> str:
    """Why the run may not start again, or nothing if it may."""
    if memory.failures_in_a_row <= policy.max_restarts:
        return ""
    return (
        f"gave up after {count(memory.failures_in_a_row, 'failure')} with no new checkpoint "
        f"(--max-restarts {policy.max_restarts})"
    )


def requeues_exhausted(policy: Policy, requeues: int) -> str:
    if requeues < policy.max_requeues:
        return ""
    return f"gave up after {count(requeues, 'requeue')} (--max-requeues {policy.max_requeues})"


def pause_s(memory: Memory, *, stepped: bool) -> float:
    """Failing before the first step again and again suggests an outage, which needs time."""
    if stepped or memory.failures_in_a_row < 2:
        return 0.0
    return min(_MAX_PAUSE_S, 0.25 * 2.0 ** min(memory.failures_in_a_row - 2, 10))
