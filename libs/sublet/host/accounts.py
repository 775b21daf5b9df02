"""Using files as another account."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from sublet.host import processes


def act_as(ids: tuple[int, int] | None) -> None:
    """Use files with this UID and GID, in this thread only. For any process but root's, it changes nothing."""
    if ids:
        processes.libc().setfsgid(ids[1])
        processes.libc().setfsuid(ids[0])


@contextmanager
def acting_as(ids: tuple[int, int] | None) -> Iterator[None]:
    act_as(ids)
    try:
        yield
    finally:
        if ids:
            processes.libc().setfsuid(os.geteuid())
            processes.libc().setfsgid(os.getegid())
