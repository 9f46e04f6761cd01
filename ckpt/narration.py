"""What keepstep tells the user on standard error while a run goes on."""

import contextlib
import sys

from keepstep.events import types as events
from keepstep.units import count, format_duration, format_size

_said: set[str] = set()


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a full disk or a closed pipe stops no run
        sys.stderr.write(f"keepstep: {text}\n")
        sys.stderr.flush()


def warn(text: str, *, once: bool = False) -> None:
    if once and text in _said:
        return
    if once:
        _said.add(text)
    say(f"warning: {text}")


def narrate(event: events.Event) -> None:
    match event:
        case events.Launched():
            where = count(len(event.nodes), "node")
            say(f"generation {event.generation}: {count(event.world_size, 'rank')} on {where}")
        case events.Restored():
            start = f"resumed from step {event.step}" if event.checkpoint else "started at step 0"
            say(f"{start}, restart count {event.generation - 1}")
        case events.Committed():
            size, lag = format_size(event.size_bytes), format_duration(event.lag_s)
            say(f"committed step {event.step} ({size}, {lag} in the background)")
        case events.SaveFailed():
            warn(f"the save of step {event.step} failed: {event.reason}")
        case events.SavePostponed():
            say(f"put off the save of step {event.step}: the one before is still being written")
        case events.Quarantined():
            warn(f"quarantined the checkpoint of step {event.step}: {event.reason}")
        case events.IntervalSet():
            steps, seconds = event.interval_steps, event.interval_s or 0.0
            every = count(steps, "step") if steps else format_duration(seconds)
            say(f"saving every {every} ({event.reason})")
        case events.Interrupted():
            after = "" if event.step is None else f" after step {event.step}"
            say(f"interrupted{after} ({event.cause}): {event.evidence}")
