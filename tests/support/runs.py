"""Supervised runs of the test trainer, and what must hold at their end."""

import contextlib
import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from keepstep.drill.watched import Supervised
from keepstep.events.types import Interrupted, Restored
from support.lab import until

TRAINER = Path(__file__).with_name("trainer.py")
references = None  # a folder in which the workers of one pytest run share their reference digests


def keepstep(*argv, **how):
    argv = [sys.executable, "-m", "keepstep", *map(str, argv)]
    return subprocess.run(argv, capture_output=True, text=True, errors="surrogateescape", **how)


def as_json(*argv):
    done = keepstep(*argv, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def trainer(*faults, steps=600, **flags):
    words = [sys.executable, TRAINER, f"--steps={steps}", *(f"--fault={f}" for f in faults)]
    return words + [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in flags.items()
        if value
    ]


def start(folder, options="", *faults, ranks=3, env=None, **flags):
    options = options.split() if isinstance(options, str) else options
    usual = ["--local", f"-n{ranks}", "--interval=50steps", "--no-standby"]
    usual += ["--mpi"] * flags.get("mpi", 0)
    return Supervised(folder / "run", [*usual, *options], trainer(*faults, **flags), env)


def start_paced(folder, options="", *faults, pace=0.02, steps=2000, **flags):
    """It stays slow, and so stays alive, until `hurry`."""
    return start(folder, options, *faults, pace=pace, steps=steps, hurry=folder / "hurry", **flags)


def hurry(job):
    (job.run.parent / "hurry").touch()


@functools.cache
def reference(ranks=3, steps=600, mpi=False):
    if references is None:
        return _undisturbed_digest(ranks, steps, mpi)
    link = references / f"reference-{ranks}-{steps}-{bool(mpi)}"
    if not link.is_symlink():
        with contextlib.suppress(FileExistsError):  # a link, since it appears whole or not at all
            link.symlink_to(_undisturbed_digest(ranks, steps, mpi))
    return link.readlink().name


def _undisturbed_digest(ranks, steps, mpi):
    with (
        tempfile.TemporaryDirectory() as folder,
        start(Path(folder), ranks=ranks, steps=steps, mpi=mpi) as job,
    ):
        assert job.finish() == 0, job.output()
        assert not job.events(Interrupted)
        return digest(job)


def digest(job):
    found = re.findall(r"^digest (\w+)", job.output(), re.MULTILINE)
    assert found, job.output()
    return found[-1]


def ends_undisturbed(job, **shape):
    assert job.finish() == 0, job.output()
    assert digest(job) == reference(**shape), job.output()
    leaves_nothing(job)


def hurries_to_undisturbed_end(job, **shape):
    hurry(job)
    ends_undisturbed(job, **{"steps": 2000, **shape})


def leaves_nothing(job):
    try:
        until("the last process to end", lambda: not job.family.members(), 30)
    except AssertionError:
        raise AssertionError(f"left behind: {job.family.members()}") from None


def resumed(job):
    return [event.step for event in job.events(Restored)]


def causes(job):
    return [str(event.cause) for event in job.events(Interrupted)]
