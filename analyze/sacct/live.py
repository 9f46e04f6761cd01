"""Calls sacct, and puts into words why it gave no answer."""

import os
import subprocess
from collections.abc import Sequence
from datetime import datetime

from keepstep.analyze.sacct.columns import WANTED
from keepstep.errors import SlurmError


def dump(job_ids: Sequence[str], since: float | None, timeout_s: float) -> bytes:
    """Every attempt and step of the given jobs, or else of the user's jobs since an instant."""
    # One unknown field fails the whole query, and the fields differ between versions.
    offered = _call(["--helpformat"], timeout_s).decode(errors="replace").lower().split()
    fields = [name for name in WANTED if name.lower() in offered]
    if not {"JobID", "State"} <= set(fields):
        raise SlurmError("sacct --helpformat does not list the JobID and State fields")
    arguments = ["--parsable2", "--duplicates", "--noconvert", "--delimiter=\x1f"]
    arguments.append(f"--format={','.join(fields)}")
    if job_ids:
        arguments.append(f"--jobs={','.join(job_ids)}")
    if since is not None:
        arguments.append(f"--starttime={datetime.fromtimestamp(since):%Y-%m-%dT%H:%M:%S}")
    return _call(arguments, timeout_s)


def _call(arguments: list[str], timeout_s: float) -> bytes:
    try:
        done = subprocess.run(
            ["sacct", *arguments],
            # Epoch seconds, because sacct's local times do not say which zone they are in.
            env={**os.environ, "SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout_s,
            check=False,
        )
    except FileNotFoundError:
        raise SlurmError("sacct is not on the PATH") from None
    except OSError as error:
        raise SlurmError(f"sacct cannot be run ({error.strerror})") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"sacct did not answer within {timeout_s:g} s") from None
    if done.returncode != 0 or not done.stdout.strip():
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        how = f"exited with {done.returncode}" if done.returncode else "printed nothing"
        raise SlurmError(f"sacct {how}" + (f": {said!r}" if said else ""))
    return done.stdout
