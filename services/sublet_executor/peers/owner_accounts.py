"""Who may claim, and their names. A look-up can wait on a directory server, so no eviction waits for one."""

import asyncio
import grp
import os
import pwd
from collections.abc import Callable, Sequence
from contextlib import suppress

from sublet.errors import SubletError


def _uids(entry: str) -> set[int]:
    try:
        if entry.startswith("@"):
            group = grp.getgrnam(entry[1:])
            return {user.pw_uid for user in pwd.getpwall() if user.pw_gid == group.gr_gid} | {
                pwd.getpwnam(member).pw_uid for member in group.gr_mem
            }
        return {int(entry) if entry.isdecimal() else pwd.getpwnam(entry).pw_uid}
    except KeyError:
        raise SubletError(
            f"harvest.owners: {entry!r} is unknown on this node; give a user, a numeric UID or an @group"
        ) from None


class OwnerAccounts:
    def __init__(self, owners: Sequence[str] | None, on_new_name: Callable[[], None]) -> None:
        self._owners = None if owners is None else {uid for entry in owners for uid in _uids(entry)}
        self._on_new_name = on_new_name
        self._names: dict[int, str] = {}
        self._look_up(os.getuid())

    @property
    def anyone_may_claim(self) -> bool:
        return self._owners is None

    def may_claim(self, uid: int) -> bool:
        return self._owners is None or uid in self._owners or uid == 0

    def is_admin(self, uid: int | None) -> bool:
        return uid in (0, os.getuid())

    def name(self, uid: int) -> str:
        """Return a user's name. The number stands in until the name has been found."""
        if uid not in self._names:
            self._names[uid] = f"UID {uid}"
            found = asyncio.get_running_loop().run_in_executor(None, self._look_up, uid)
            found.add_done_callback(lambda _: self._on_new_name())
        return self._names[uid]

    def _look_up(self, uid: int) -> None:
        with suppress(KeyError):
            self._names[uid] = pwd.getpwuid(uid).pw_name
