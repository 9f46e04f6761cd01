"""A trainer that knows nothing of keepstep: it prints like Megatron, and saves by itself."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

saved, faults = Path(sys.argv[1]), dict(word.split("=") for word in sys.argv[2:])
last = os.environ["RANK"] == str(int(os.environ["WORLD_SIZE"]) - 1)
fault, _, fault_step = faults.get(os.environ["TORCHELASTIC_RESTART_COUNT"], "").partition("@")
step, total = int(saved.read_text()) if saved.exists() else 0, 100


def save():
    print(f"saving checkpoint at iteration {step:7d} to {saved}")
    time.sleep(0.05)
    saved.with_suffix(".new").write_text(str(step))
    saved.with_suffix(".new").replace(saved)
    print(f"  successfully saved checkpoint from iteration {step:7d} to {saved}")


def leave(*_):
    save() if last else None
    sys.exit(0)


signal.signal(signal.SIGTERM, leave)
while not last and not (saved.exists() and saved.read_text() == str(total)):
    time.sleep(0.05)
while last and step < total:
    time.sleep(0.02)
    step += 1
    if step % 2 == 0:
        print(f" iteration {step:8d}/{total:8d} | consumed samples: {step * 8} | lm loss: 1.0 |")
    if step % 20 == 0:
        save()
    if str(step) == fault_step:
        os.kill(os.getpid(), signal.SIGKILL) if fault == "kill" else threading.Event().wait()
