"""Makes up sacct dumps with known failures, and a stand-in for sacct that prints them."""

import json
import sys
from math import gamma

import numpy as np

from support.stories import EPOCH

HEADER = (
    "JobID|JobName|State|ExitCode|Submit|Start|End|NNodes|NodeList|AllocTRES|FailedNode|Comment"
)


def row(job_id, state, start, end, *, nodes=2, name="train", submit=None, **more):
    """Times count from EPOCH. Each node has 8 GPUs."""
    times = (start if submit is None else submit, start, end)
    return "|".join(
        [
            *(str(job_id), name, state, more.get("exit_code", "0:0")),
            *("Unknown" if at is None else str(int(EPOCH + at)) for at in times),
            *(str(nodes), more.get("nodelist", ""), f"gres/gpu={8 * nodes},node={nodes}"),
            *(more.get("node", ""), more.get("comment", "")),
        ]
    )


def dump(*rows):
    return "\n".join([HEADER, *rows, ""]).encode()


def history(rng, stretches, *, limit_s=86400.0, shape=1.0):
    """(start, seconds, failed) of one job's attempts, through stretches of (MTBF, length)."""
    spells, now, until = [], 0.0, 0.0
    for mtbf_s, length_s in stretches:
        until += length_s
        while now < until:
            life_s = mtbf_s / gamma(1 + 1 / shape) * rng.weibull(shape)
            seconds = min(life_s, limit_s, until - now)
            spells.append((now, seconds, seconds == life_s))
            now += seconds
    start, seconds, failed = map(np.array, zip(*spells, strict=True))
    return start, seconds, failed


def as_dump(start, seconds, failed, nodes=2):
    return dump(
        *(
            row(i + 1, "NODE_FAIL" if bad else "TIMEOUT", at, at + length_s, nodes=nodes)
            for i, (at, length_s, bad) in enumerate(zip(start, seconds, failed, strict=True))
        )
    )


_SACCT = """#!{python} -S
import json, sys, time
from pathlib import Path
here = Path(__file__).parent
with (here / "calls").open("a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
if "--helpformat" in sys.argv:
    sys.exit(sys.stdout.buffer.write((here / "fields").read_bytes()) and 0)
{instead}
sys.stdout.buffer.write((here / "dump").read_bytes())
"""


class FakeSacct:
    """The only program on the PATH."""

    def __init__(self, folder, monkeypatch, output, fields=None, instead=""):
        self._folder = folder / "bin"
        self._folder.mkdir()
        (self._folder / "dump").write_bytes(output)
        (self._folder / "fields").write_bytes(fields or HEADER.replace("|", " ").encode())
        (self._folder / "sacct").write_text(_SACCT.format(python=sys.executable, instead=instead))
        (self._folder / "sacct").chmod(0o755)
        monkeypatch.setenv("PATH", str(self._folder))

    @property
    def queries(self):
        calls = map(json.loads, (self._folder / "calls").read_text().splitlines())
        return [call for call in calls if call != ["--helpformat"]]
