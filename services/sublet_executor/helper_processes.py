"""Ending the executor's children that are neither keepers nor guests."""

import asyncio
import os
import signal
from contextlib import suppress

_REAP_SECONDS = 0.1


def kill(pid: int, helpers: set[int]) -> None:
    """Kill a child that has not been reaped, so that the PID is still its own. It leaves `helpers` once it is reaped."""
    os.kill(pid, signal.SIGKILL)
    _reap(pid, helpers)


def _reap(pid: int, helpers: set[int]) -> None:
    with suppress(ChildProcessError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            asyncio.get_running_loop().call_later(_REAP_SECONDS, _reap, pid, helpers)
            return
    helpers.discard(pid)
