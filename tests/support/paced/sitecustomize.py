"""Paces a PyTorch script from outside. With this folder on PYTHONPATH, Python loads it before the script.

The file that PACE_FILE names holds a step and a size. The script waits after that step until the file changes.
If the size is not 0, the first large file that it then saves in `out` stalls for good at that many bytes.
"""

import ctypes
import os
import resource
import signal
import sys
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

PACE_FILE = Path(os.environ["PACE_FILE"])
steps_taken = stall_bytes = 0


def after_step(optimizer, *_):
    global steps_taken, stall_bytes
    step = int(next(iter(optimizer.state.values()))["step"])
    if (steps_taken := steps_taken + 1) == 1:
        print(f"\nbegan after step {step - 1}.", flush=True)
    last_step, size = map(int, (pace := PACE_FILE.read_text()).split())
    if step == last_step:
        print(f"\nwaiting after step {step}.", flush=True)
        while PACE_FILE.read_text() == pace:
            time.sleep(0.05)
        stall_bytes = size


def on_audit(event, arguments):
    """The kernel cuts a write short at the limit. It signals the next one, and that handler never returns."""
    if stall_bytes and event == "open" and "w" in (arguments[1] or "") and is_checkpoint(str(arguments[0])):
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGXFSZ, libc.pause)
        resource.setrlimit(resource.RLIMIT_FSIZE, (stall_bytes, stall_bytes))


def is_checkpoint(path):
    return os.path.relpath(path).startswith(("out/checkpoint-", "out/last.ckpt"))


register_optimizer_step_post_hook(after_step)
sys.addaudithook(on_audit)
