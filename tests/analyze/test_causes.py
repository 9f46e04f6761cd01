"""The root cause of an end: from logs, and from the test cluster's real sacct output."""

import pytest

from support.analyzers import document
from support.joblogs import EXIT, WATCHDOG, Output

ECC = "[rank5]: RuntimeError: CUDA error: uncorrectable ECC error encountered"
OOM = "[rank5]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
IB = "node3:9:9 [0] NCCL WARN NET/IB : Got completion from peer 10.0.0.2<5> with error 12"
DSA = "[rank5]: Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
SLURM = "slurmstepd: error: *** STEP 7.0 ON node1 CANCELLED AT {iso} "
TASK_FAILURE = SLURM + "DUE TO TASK FAILURE ***"
TIME_LIMIT = "[{iso}.032] error: *** JOB 7 ON node1 CANCELLED AT {iso} DUE TO TIME LIMIT ***"
CANCEL = "slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT {iso} ***"
HARMLESS = [
    "| GPU  Name   Persistence-M | Bus-Id   Disp.A | Volatile Uncorr. ECC |",
    DSA,
    "SLURM auto-requeueing enabled. Setting signal handlers.",
    "successfully deleted checkpoint from iteration 10",
    "+ grep -q 'CUDA out of memory' train.log",
    '    raise RuntimeError("No space left on device")',
    "[rank2]:W0101 00:03:00.536000 21 torch/_inductor/bundler.py:228] [3/0] RuntimeError: Cubin",
    "lib.py:3: UserWarning: this may cause CUDA out of memory errors",
    "Stale file handle, retrying in 1 s",
    "node1 kernel: NVRM: Xid (PCI:0000:10:1c): 31, pid=1850, MMU fault",
]


def blows(*script):
    """After 100 steps: lines, and the seconds that pass between them."""
    log = Output().start().train(100)
    for item in script:
        log.say(item) if isinstance(item, str) else item(log) if callable(item) else log.wait(item)
    return document("report", "--log=-", "--no-sacct", stdin=log.text)["interruptions"]


@pytest.mark.parametrize(
    ("script", "cause", "quoted"),
    [
        ([ECC, DSA, 600, WATCHDOG, EXIT, TASK_FAILURE], "hardware", "ECC"),
        ([IB, ECC, EXIT], "hardware", "ECC"),
        (["NVRM: Xid (PCI:0000:10:1c): 79, GPU has fallen off the bus"], "hardware", "Xid"),
        (["Unable to determine the device handle for GPU 0000:1A", EXIT], "hardware", "handle"),
        ([IB, "ncclSystemError: System call failed", 600, WATCHDOG], "network", "NET/IB"),
        (["[rank1]: ncclSystemError: System call failed", EXIT], "network", "ncclSystemError"),
        (["OSError: [Errno 116] Stale file handle", EXIT], "storage", "Stale"),
        (["OSError: [Errno 28] No space left on device", 600, WATCHDOG], "storage", "space"),
        ([OOM, IB, EXIT, SLURM + "***"], "out_of_memory", "Tried"),
        ([TASK_FAILURE, "error: Detected 1 oom_kill event in StepId=7.0."], "out_of_memory", "oom"),
        (["RuntimeError: CUDA error: device-side assert triggered", DSA], "crash", "triggered"),
        (["[rank2]: KeyError: 'label'", IB, 600, WATCHDOG], "crash", "KeyError"),
        (["ValueError: loss is NaN", EXIT, SLURM + "***"], "crash", "NaN"),
        ([EXIT, TASK_FAILURE], "crash", "exit code 1"),
        ([600, WATCHDOG, "[rank3]: torch.distributed.DistBackendError: x", EXIT], "hang", "Watch"),
        ([600, WATCHDOG, 3000, TIME_LIMIT], "hang", "Watchdog"),
        ([7200, TIME_LIMIT], "hang", "no step for 2 h"),
        ([ECC, EXIT, 1, CANCEL], "hardware", "ECC"),
        ([OOM, CANCEL.replace("} ***", "} DUE TO JOB REQUEUE ***")], "out_of_memory", "Tried"),
        ([ECC, 7200, TIME_LIMIT], "hardware", "ECC"),
        (
            [1, TIME_LIMIT, "[rank1]: RuntimeError: DataLoader worker killed", IB],
            "time_limit",
            "TIME",
        ),
        ([*HARMLESS, 1, TIME_LIMIT], "time_limit", "TIME LIMIT"),
        ([*HARMLESS, 600, WATCHDOG], "hang", "Watchdog"),
        ([OOM, lambda log: log.train(400), 1, CANCEL], "cancelled", "JOB 7"),
        ([OOM, lambda log: log.train(110), EXIT], "out_of_memory", "Tried"),  # a late flush
        (
            [SLURM + "***", 9, CANCEL.replace("} ***", "} DUE TO PREEMPTION ***")],
            "preempted",
            "PREE",
        ),
        ([CANCEL.replace("} ***", "} DUE to SIGNAL Terminated ***")], "cancelled", "SIGNAL"),
        ([CANCEL.replace("} ***", "} DUE TO JOB REQUEUE ***")], "unknown", "REQUEUE"),
        (["[exiting program after 230.1 minutes] datetime: {whole} "], "time_limit", "exiting"),
    ],
)
def test_the_root_cause_wins_and_its_line_is_the_evidence(script, cause, quoted):
    (blow,) = blows(*script)
    assert blow["cause"] == cause
    assert quoted in blow["evidence"]
    planned = None if cause == "unknown" else cause in ("time_limit", "cancelled", "preempted")
    assert blow["planned"] is planned


def test_look_alikes_are_no_interruption():
    assert blows(*HARMLESS) == []


def test_an_error_that_the_run_outlived_is_no_interruption():
    assert blows(OOM, lambda log: log.train(1000).finish()) == []


def test_the_failed_node_is_the_one_that_srun_names():
    lost = SLURM + "DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***"
    (blow,) = blows(IB, 300, lost, "srun: error: Node failure on node9")
    assert (blow["cause"], blow["node"], blow["rank"]) == ("node_failure", "node9", None)
    assert blow["detect_s"] == pytest.approx(300, abs=2)
    assert blows(300, lost)[0]["node"] is None


def test_the_rank_that_raised_is_named():
    assert blows(ECC, 600, WATCHDOG)[0]["rank"] == 5
