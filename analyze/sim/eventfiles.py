"""Writes a simulated run's events as a run's folder, for `keepstep report` and the advisor."""

from pathlib import Path

from msgspec.structs import replace

from keepstep.errors import InputError
from keepstep.events import log
from keepstep.events.types import Event

_ORIGIN = 946_684_800.0  # the year 2000, which nobody takes for a real run's


class EventFiles:
    def __init__(self, folder: Path) -> None:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"--events {folder}: must be a new or empty folder")
        self._folder = folder

    def add(self, event: Event) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        instants = ((name, getattr(event, name, None)) for name in ("at", "since", "fault_at"))
        dated = {name: _ORIGIN + at for name, at in instants if at is not None}
        log.append(self._folder, replace(event, **dated))
