"""How a rank's end is told to its supervisor, even if it comes before `attach`.

mpi4py finalises MPI as Python ends, and that waits for all ranks. So a rank that fails alone never
exits, and its peers wait for it in their next collective.
"""

import contextlib
import os
import sys
from typing import Any

from keepstep.ckpt import process
from keepstep.wire import frames, trust
from keepstep.wire import messages as wire

_MAX_ERROR_CHARS = 500
_has_session = False


def watch() -> None:
    process.on_exit(_at_exit)


def leave_to_session() -> None:
    global _has_session
    _has_session = True


def mpi_world() -> Any:
    """Never imports mpi4py, since that would initialise MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def describe(error: BaseException | None) -> str:
    first_line = str(error).strip().partition("\n")[0][:_MAX_ERROR_CHARS]
    return printable(f"{type(error).__name__}: {first_line}".removesuffix(": "))


def printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _at_exit() -> None:
    # A rank's helpers inherit its variables, but not its place in MPI's world.
    if _has_session or (comm := mpi_world()) is None or comm.Get_size() == 1:
        return
    env = os.environ
    me = int(env["KEEPSTEP_GENERATION"]), int(env["KEEPSTEP_RANK"])
    error = getattr(sys, "last_value", None)  # Python tells nobody the status of a `sys.exit`
    last = wire.Exiting(*me) if error is None else wire.Raised(*me, describe(error), fatal=True)
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(OSError), trust.connect_agent(env["KEEPSTEP_AGENT"]) as agent:
        agent.sendall(frames.encode([last]))
