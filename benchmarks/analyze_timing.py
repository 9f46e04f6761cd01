"""Times commands in processes of their own, taking turns, so that other load falls on all alike."""

import os
import statistics
import subprocess
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_mb: float
    output: bytes


def once(command):
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    with process.stdout:
        output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command} exited with {process.returncode}")
    cpu_s = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - began, cpu_s, usage.ru_maxrss / 1000, output)


def in_turn(commands, rounds):
    """The median times and the highest peak of each."""
    costs = [[once(command) for command in commands.values()] for _ in range(rounds)]
    return {
        name: Cost(
            statistics.median(cost.wall_s for cost in own),
            statistics.median(cost.cpu_s for cost in own),
            max(cost.peak_mb for cost in own),
            own[0].output,
        )
        for name, own in zip(commands, zip(*costs, strict=True), strict=True)
    }


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*titles):
    print_row(*titles)
    print_row(*["---"] * len(titles))
