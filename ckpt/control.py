"""How a login node talks to a live run: through small files, since firewalls often part them.

The coordinator rewrites `control/status.json` as its heartbeat, and takes requests from beside it.
Nothing here is needed for safety. The journal sees to that.
"""

import contextlib
import os
import secrets
import socket
import time
from pathlib import Path

import msgspec

PERIOD_S = 1.0
SAVE, STOP = "save", "stop"
_PATIENCE_S = 10 * PERIOD_S
_OLD_S = 600.0  # far beyond any difference between two machines' clocks


class Status(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = 1
    at: float
    stage: str
    generation: int
    step: int | None = None
    can_save: bool = False
    spares: tuple[str, ...] = ()
    suspects: tuple[str, ...] = ()
    straggler: int | None = None
    host: str = ""
    pid: int = 0
    process: str = ""  # tells this process from any other that has its pid


class Post:
    """The coordinator's end."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "control"
        self._me = {"host": socket.gethostname(), "pid": os.getpid()}
        self._process = _process(os.getpid())

    def exchange(self, status: Status) -> list[str]:
        requests = []
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            for name in os.listdir(self._folder):
                if (kind := name.partition(".request-")[0]) in (SAVE, STOP):
                    (self._folder / name).unlink()
                    requests.append(kind)
            draft = self._folder / ".status.json"
            status = msgspec.structs.replace(status, process=self._process, **self._me)
            draft.write_bytes(msgspec.json.encode(status))
            draft.replace(self._folder / "status.json")
        return requests

    def close(self) -> None:
        status = _read(self._folder.parent)
        if status and status.process == self._process:  # and not a successor's
            with contextlib.suppress(OSError):
                for path in (self._folder / "status.json", *self._folder.glob("*.request-*")):
                    path.unlink()


def request(run: Path, kind: str) -> Path:
    """The file goes away when the coordinator has taken it."""
    path = run / "control" / f"{kind}.request-{secrets.token_hex(4)}"
    path.touch()
    return path


def live_status(run: Path) -> Status | None:
    """The status of the run's coordinator, if it is alive. Takes up to ten seconds to tell."""
    if (first := _read(run)) is None:
        return None
    if first.process.partition("/")[0] == _machine():
        return first if _process(first.pid) == first.process else None
    deadline = time.monotonic() + _PATIENCE_S
    while time.time() - first.at < _OLD_S and time.monotonic() < deadline:
        time.sleep(PERIOD_S / 10)
        if (now := _read(run)) != first:
            return now
    return None


def _read(run: Path) -> Status | None:
    try:
        os.listdir(run / "control")  # makes NFS look again
        return msgspec.json.decode((run / "control" / "status.json").read_bytes(), type=Status)
    except (OSError, ValueError):
        return None


def _machine() -> str:
    """Equal for processes that see the same pids."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}"


def _process(pid: int) -> str:
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return ""
    return "" if state == "Z" else f"{_machine()}/{pid}/{fields[18]}"  # when it started
