"""What an agent does once it has lost the supervisor.

Under `--no-kill`, Slurm leaves a job whose batch host has died RUNNING for ever. Only the agents
are left to end it.
"""

import contextlib
import os
import time
from pathlib import Path

from keepstep.ckpt import control
from keepstep.errors import SlurmError
from keepstep.events.types import Cause
from keepstep.jobs import slurm
from keepstep.jobs.orders import Orders
from keepstep.wire import trust

_TURN_S, _MAX_TURNS = 2.0, 30
_TRIES = 20


def rescue(orders: Orders, node: str) -> None:
    if (job := orders.job) is None or (cause := _diagnose(orders)) is None:
        return
    others = [name for name in orders.nodes if name != orders.nodes[0]] or [node]
    turn = others.index(node) if node in others else 1  # in turn, to spare Slurm a storm of calls
    time.sleep(_TURN_S * min(turn, _MAX_TURNS))
    for _ in range(_TRIES):
        with contextlib.suppress(SlurmError):
            if not slurm.show(job.id).is_batch:
                return
            if job.final or not (job.script or slurm.show(job.id).requeueable):
                if cause is Cause.NODE_FAILURE:
                    slurm.call("scancel", job.id)
            elif job.start_again(cause) and job.script:
                slurm.call("scancel", job.id)
            return
        time.sleep(_TURN_S * 5)


def _diagnose(orders: Orders) -> Cause | None:
    """None if the supervisor lives, and it is this node that was cut off or given up."""
    try:
        trust.connect(orders.address, timeout_s=3.0).close()
    except ConnectionRefusedError:
        return Cause.CRASH
    except OSError:
        return None if control.live_status(Path(os.fsdecode(orders.run))) else Cause.NODE_FAILURE
    return None
