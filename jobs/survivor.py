"""What an agent does once it has lost the supervisor.

Under `--no-kill`, Slurm leaves a job whose batch host has died RUNNING for ever. Only the agents
are left to end it.
"""

import contextlib
import os
import time
from pathlib import Path

from keepstep.ckpt import control, journal
from keepstep.errors import KeepstepError, SlurmError
from keepstep.events.types import Cause, Outcome
from keepstep.jobs import slurm
from keepstep.jobs.orders import Orders
from keepstep.wire import trust

_TURN_S, _MAX_TURNS = 2.0, 30
_TRIES = 180  # half an hour or more, should the controller be away too


def rescue(orders: Orders, node: str) -> None:
    if (job := orders.job) is None or (cause := _diagnose(orders, job)) is None:
        return
    others = [name for name in orders.nodes if name != orders.nodes[0]] or [node]
    turn = others.index(node) if node in others else 1  # in turn, to spare Slurm a storm of calls
    time.sleep(_TURN_S * min(turn, _MAX_TURNS))
    lost = orders.nodes[:1] if cause is Cause.NODE_FAILURE else ()
    for _ in range(_TRIES):
        with contextlib.suppress(SlurmError):
            if not slurm.show(job.id).is_batch:
                return
            if job.final or not (job.script or slurm.show(job.id).requeueable):
                if cause is Cause.NODE_FAILURE:
                    slurm.call("scancel", job.id)
            elif job.start_again(cause, avoid=lost) and job.script:
                slurm.call("scancel", job.id)
            return
        time.sleep(_TURN_S * 5)


def _diagnose(orders: Orders, job: slurm.Job) -> Cause | None:
    """None if the run needs no help. It waits while the supervisor lives but cannot be reached.

    Either end may be the one that is cut off. If it is the supervisor, it will want a requeue
    that it cannot ask Slurm for.
    """
    run = Path(os.fsdecode(orders.run))
    while True:
        try:
            trust.connect(orders.address, timeout_s=3.0).close()
            return None  # it has given this node up
        except OSError as error:
            cause = Cause.CRASH if isinstance(error, ConnectionRefusedError) else Cause.NODE_FAILURE
        if not control.live_status(run):
            break
        time.sleep(_TURN_S)
    with contextlib.suppress(OSError, KeepstepError):
        record = journal.read_head(run).record
        if record.job_id != job.id or record.outcome not in (None, Outcome.REQUEUED):
            return None
        return Cause.NODE_FAILURE if record.outcome else cause
    return cause
