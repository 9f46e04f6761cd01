"""Times `keepstep report --log` on made-up logs of two sizes, to show speed and flat memory.

    python benchmarks/analyze_logs.py [--mb 100 1000]

Each is a whole process, imports included, beside a Python loop that merely reads the lines.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from analyze_timing import in_turn, print_head, print_row

_READ = "import sys\nfor line in open(sys.argv[1], errors='replace'): pass"
_MEGATRON = (
    "55:  [{at}.610181] iteration {step:8}/99999999 | consumed samples: {step:12} | elapsed time "
    "per iteration (ms): 2000.0 | throughput per GPU (TFLOP/s/GPU): 264.9 | learning rate: "
    "6.000000E-07 | global batch size:   336 | lm loss: 2.387695E+00 | loss scale: 1.0 | grad "
    "norm: 0.120 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
)
_TIMERS = "55:     forward-backward ...............................: (1514.69, 1528.49)\n" * 12
_SAVE = (
    " 0: [{at}.700000] saving checkpoint at iteration {step:7} to /scratch/run in torch format\n"
    " 0:   [{at}.900000] successfully saved checkpoint from iteration {step:7} to /scratch/run\n"
)
_TITAN = (
    "[rank0]:[titan] {at},190 - root - INFO - \x1b[31mstep: {step}  \x1b[32mloss: 12.43520  "
    "\x1b[38;2;180;60;0mgrad_norm: 25.7500  \x1b[38;2;54;234;195mmemory: 173.94GiB(97.53%)  "
    "\x1b[34mtps: 475  \x1b[36mtflops: 81.56  \x1b[35mmfu: 3.63%\x1b[39m\n"
)
_BAR = "\r 40%|███▉      | {step}/99999999 [{elapsed}<04:33,  2.00s/it]"
# What each step prints, and what each thousandth adds.
SHAPES = {
    "Megatron, with timers": (_MEGATRON + _TIMERS, _SAVE),
    "Megatron, only steps": (_MEGATRON, _SAVE),
    "torchtitan, coloured": (_TITAN, ""),
    "Hugging Face, only bars": (_BAR, "{{'loss': 2.1}}\n"),
}


def write(path, shape, size_bytes):
    """Returns the last step."""
    each, seldom = SHAPES[shape]
    step = 0
    with path.open("w", newline="") as file:
        while file.tell() < size_bytes:
            for step in range(step + 1, step + 1001):  # noqa: B020
                at = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(1_767_225_600 + 2 * step))
                elapsed = f"{step // 1800}:{step // 30 % 60:02}:{2 * step % 60:02}"
                file.write(each.format(at=at, step=step, elapsed=elapsed))
            file.write(seldom.format(at=at, step=step))
    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", type=Path, help="keep the logs here")
    given = parser.parse_args()
    report = [sys.executable, "-m", "keepstep", "report", "--no-sacct", "--timezone=UTC", "--json"]
    print_head("Log", "MB", "MB/s", "MB per CPU-second", "Bare loop, MB/s", "Peak, MB")
    with tempfile.TemporaryDirectory() as scratch:
        for index, shape in enumerate(SHAPES):
            for size_mb in given.mb:
                path = Path(given.dir, f"{index}.log") if given.dir else Path(scratch, "job.log")
                last = write(path, shape, size_mb * 1e6)
                commands = {
                    "read": [sys.executable, "-c", _READ, path],
                    "report": [*report, "--log", path],
                }
                read, ours = in_turn(commands, given.rounds).values()
                if (found := json.loads(ours.output)["steps"]["retained"]) != last:
                    raise SystemExit(f"{shape}: found {found} steps of {last}")
                mb = path.stat().st_size / 1e6
                figures = (mb, mb / ours.wall_s, mb / ours.cpu_s, mb / read.wall_s, ours.peak_mb)
                print_row(shape, *(f"{figure:,.0f}" for figure in figures))


if __name__ == "__main__":
    main()
