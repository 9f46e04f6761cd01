"""A script with no supervisor: `standalone.py API FOLDER STEPS [mpi|gloo]`."""

import os
import sys

import numpy as np

import keepstep

api, folder, steps, *library = sys.argv[1:]
if library == ["mpi"]:
    from mpi4py import MPI  # noqa: F401
elif library == ["gloo"]:
    import torch.distributed

    torch.distributed.init_process_group("gloo")
variables = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
rank = next((int(os.environ[name]) for name in variables if name in os.environ), 0)
own, shared = np.zeros(1), np.zeros(1 << 19)

if api == "attach":
    with keepstep.attach({"own": own}, {"shared": shared}, directory=folder) as run:
        first = run.resumed_from
        for _ in run.steps(int(steps)):
            own += rank + 1
            shared += 1
else:
    checkpoints = keepstep.Checkpointer(folder, {"own": own}, {"shared": shared})
    first = checkpoints.restore()
    for _ in range(first or 0, int(steps)):
        own += rank + 1
        shared += 1
    checkpoints.save(int(steps))  # never closed: the process's exit must wait for the commit

os.write(1, f"rank {rank} from {first}: {own[0]:.0f} {shared.mean():.0f}\n".encode())
