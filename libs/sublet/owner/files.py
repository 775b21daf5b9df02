"""A claim's file. It says which GPUs are meant, to an executor that was not there to be asked."""

from __future__ import annotations

import os
import select

from sublet import paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def path_of(node_dir: str, claim_id: str) -> str:
    return os.path.join(node_dir, paths.CLAIMS_DIR, claim_id)


def write(node_dir: str, claim_id: str, request: bytes) -> None:
    os.makedirs(os.path.join(node_dir, paths.CLAIMS_DIR), exist_ok=True)
    paths.write_atomically(path_of(node_dir, claim_id), request, 0o644)


def in_another_process(work: Callable[[], None], wait_seconds: float) -> None:
    """Try some work on a disk, and wait for it no longer than this.

    A thread would not do. While one waits for a frozen disk, its process can neither execute a command nor exit.
    """
    try:
        finished, unfinished = os.pipe()
    except OSError:
        return
    try:
        try:
            if (child := os.fork()) == 0:
                _detach(work, unfinished)
        finally:
            os.close(unfinished)
        waiter = select.poll()
        waiter.register(finished)
        waiter.poll(wait_seconds * 1000)
        os.waitpid(child, 0)
    except OSError:
        return
    finally:
        os.close(finished)


def _detach(work: Callable[[], None], keep: int) -> None:
    """Run the work in a grandchild that holds nothing of the owner's open. Never returns."""
    try:
        if os.fork() == 0:
            os.closerange(0, keep)
            os.closerange(keep + 1, os.sysconf("SC_OPEN_MAX"))
            work()
    finally:
        os._exit(0)
