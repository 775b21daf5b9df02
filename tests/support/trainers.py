"""Guests that have helpers when SIGTERM comes. The first argument names one. Each prints "ready" first."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time


def say(text):
    os.write(1, f"{text}\n".encode())


def stay(*_):
    time.sleep(170)


def listen():
    """Returns a list that grows with each SIGTERM."""
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    return heard


def wait_for(heard):
    say("ready")
    while not heard:
        time.sleep(0.01)


def saver(seconds="0.5"):
    """Saves through a helper that has no handler, for this long."""
    helper = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    wait_for(heard := listen())
    until = time.monotonic() + float(seconds)
    while time.monotonic() < until:
        helper.stdin.write(b".")
        assert helper.stdout.read(1) == b"."
        time.sleep(0.01)
    say(f"saved after {len(heard)} SIGTERM")


def saver_that_drops_its_handler():
    helper = subprocess.Popen(["sleep", "170"])
    wait_for(listen())
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    time.sleep(0.5)  # the save
    say("saved after 1 SIGTERM" if helper.poll() is None else "the helper died")


def saver_that_leaves_helpers():
    """One helper has no handler, one ignores SIGTERM, and one has inherited the saver's handler."""
    subprocess.Popen(["sleep", "170"])
    subprocess.Popen(["sleep", "170"], preexec_fn=lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    heard = listen()
    if os.fork() == 0:
        stay()
    else:
        wait_for(heard)
        say(f"saved after {len(heard)} SIGTERM")


def helper_that_ends_with_its_parent():
    listen()
    say("ready")
    sys.stdin.read()


def plain_with_helpers():
    """Has no handler. One helper has, and multiprocessing's resource tracker ignores SIGTERM."""
    with (
        multiprocessing.get_context("spawn").Lock(),
        subprocess.Popen(
            [sys.executable, __file__, "helper_that_ends_with_its_parent"], stdin=subprocess.PIPE
        ),
    ):
        stay()


def _batches(start_method="fork"):
    from torch.utils.data import DataLoader

    batches = iter(
        DataLoader(range(10**9), batch_size=4, num_workers=2, multiprocessing_context=start_method)
    )
    next(batches), next(batches)  # both workers have set their own handlers by now
    return batches


def torch_saver():
    import torch

    heard, batches = listen(), _batches()
    wait_for(heard)
    torch.save([next(batches) for _ in range(200)], f"saved{os.environ.get('RANK', '')}.pt")
    say(f"saved after {len(heard)} SIGTERM")


def _spawned_rank(_):
    saver()


def torch_spawn():
    import torch.multiprocessing

    torch.multiprocessing.spawn(_spawned_rank, nprocs=2)


def torch_plain(start_method):
    batches = _batches(start_method)
    say("ready")
    stay(batches)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
