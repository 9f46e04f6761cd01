import os
import subprocess

import pytest

from keepstep.jobs import processes


def check(*args, **env):
    argv = [processes.script("keepstep-node-check"), *args]
    done = subprocess.run(argv, env={**os.environ, **env}, capture_output=True, text=True)
    return done.returncode, done.stdout.strip()


@pytest.mark.parametrize(
    ("nvidia_smi", "verdict"),
    [
        ("echo '0, 0'; echo '1, [N/A]'", ""),
        ("echo '0, 0'; echo '1, 3'", "GPU 1 has 3 uncorrected ECC errors"),
        ("echo '0, 0'", "only 1 of its 2 GPUs answer"),
        ("echo 'GPU is lost'; exit 15", "nvidia-smi failed: GPU is lost"),
    ],
)
def test_gpus_are_judged_by_what_a_mock_of_nvidia_smi_says(tmp_path, nvidia_smi, verdict):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_GPUS_ON_NODE": "2"}
    assert check("--gpus", **env) == (int(bool(verdict)), verdict)


def test_the_runs_folder_and_the_scratch_must_be_there(tmp_path):
    assert check("--folder", tmp_path) == (1, f"it cannot see the run's folder {tmp_path}")
    assert check("--scratch", tmp_path / "gone")[0] == 1
    assert check("--scratch", tmp_path) == (0, "")
    assert not any(tmp_path.iterdir())
