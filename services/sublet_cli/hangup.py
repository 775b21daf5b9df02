"""Tells a lost terminal from other failures to write."""

import errno
import os
import select
import signal
from collections.abc import Iterator
from contextlib import contextmanager

# What a shell reports for a program that a hang-up has killed.
_EXIT_CODE = 128 + signal.SIGHUP
_STDOUT, _STDERR = 1, 2


def explains(error: BaseException) -> bool:
    """Whether this error came of writing to a terminal that has closed, or to an ssh that has dropped.

    With no terminal, ssh gives a command two pipes, and closes both. `| head` closes one, even after `2>&1`.
    """
    if not isinstance(error, OSError):
        return False
    if error.errno == errno.EIO:
        return bool(_closed_streams())
    return (
        error.errno == errno.EPIPE
        and _STDERR in _closed_streams()
        and not os.path.sameopenfile(_STDOUT, _STDERR)
    )


@contextmanager
def exit_quietly() -> Iterator[None]:
    """Exit with no traceback if a write finds the terminal gone. SIGHUP may be ignored, or late, or never sent."""
    try:
        yield
    except OSError as error:
        if not explains(error):
            raise
        for descriptor in _closed_streams():  # or Python would fail again when it flushes them at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        raise SystemExit(_EXIT_CODE) from None


def _closed_streams() -> list[int]:
    streams = select.poll()
    for descriptor in (_STDOUT, _STDERR):
        streams.register(descriptor, select.POLLHUP | select.POLLERR)
    return [descriptor for descriptor, _ in streams.poll(0)]
