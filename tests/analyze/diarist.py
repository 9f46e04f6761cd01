"""A trainer with faults on cue, whose rank 0 keeps its own account of the time, for comparison."""

import os
import signal
import sys
import threading
import time

import numpy as np

import keepstep
from keepstep.drill.plain_trainer import Star

PACE_S, STEPS = 0.1, 190
rank, generation = int(os.environ["RANK"]), int(os.environ["KEEPSTEP_GENERATION"])
diary = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(*words):
    if rank == 0:
        os.write(diary, " ".join(map(str, (time.time(), generation, *words))).encode() + b"\n")


def pulse():
    while True:
        note("alive")
        time.sleep(0.02)


threading.Thread(target=pulse, daemon=True).start()
comm, weights, total = Star(), np.zeros(8), np.zeros(8)
with keepstep.attach({"weights": weights}, comm=comm) as run:
    for step in run.steps(STEPS):
        note("begin", step + 1)
        if step == 55:  # so that all have completed the step before, and not only the victim
            comm.Allreduce(weights, total)
        if (generation, rank, step) == (1, 1, 55):
            os.kill(os.getpid(), signal.SIGKILL)
        if (generation, rank, step) == (2, 1, 95):
            threading.Event().wait()
        if step == 100:
            with run.phase("eval", deadline_s=60):
                time.sleep(1.5)
        is_straggling, is_shared = rank == 1 and 120 <= step < 135, 160 <= step < 175
        time.sleep(PACE_S * (3 if is_straggling else 2 if is_shared else 1))
        run.work_done()
        comm.Allreduce(weights, total)
        note("end", step + 1)
note("after")
