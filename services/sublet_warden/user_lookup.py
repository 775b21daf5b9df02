"""Looks up users' names and groups in a thread. A directory server may hang, and lifting a limit must not wait."""

import grp
import os
import pwd
import queue
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from sublet_warden.process_stats import safe_text
from sublet_warden.wanted_limits import Account

_FRESH_SECONDS = 300
_UNNAMED_FRESH_SECONDS = 10
_WAIT_SECONDS = 1.0


def _group_name(gid: int) -> str:
    with suppress(KeyError):
        return safe_text(grp.getgrgid(gid).gr_name)
    return str(gid)


def _look_up(uid: int) -> Account | None:
    with suppress(KeyError, OSError, OverflowError):
        entry = pwd.getpwuid(uid)
        gids = dict.fromkeys(os.getgrouplist(entry.pw_name, entry.pw_gid))
        return Account(uid, safe_text(entry.pw_name), tuple(map(_group_name, gids)))
    return None


class UserLookup:
    def __init__(self) -> None:
        self._known: dict[int, Account] = {}
        self._due: dict[int, float] = {}
        self._wanted: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._changed = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def of(self, uids: Iterable[int]) -> dict[int, Account]:
        """The accounts of these users, leaving out any whose first look-up has not come back."""
        listed, moment = list(uids), time.monotonic()
        with self._changed:
            new = [uid for uid in listed if uid not in self._due]
            for uid in listed:
                if self._due.get(uid, moment) <= moment:
                    self._due[uid] = float("inf")
                    self._wanted.put(uid)
            self._changed.wait_for(lambda: all(uid in self._known for uid in new), _WAIT_SECONDS)
            return {uid: self._known[uid] for uid in listed if uid in self._known}

    def _work(self) -> None:
        while True:
            found = _look_up(uid := self._wanted.get())
            with self._changed:
                # An outage looks like a deleted account, so the last answer is kept.
                self._known[uid] = found or self._known.get(uid) or Account(uid, str(uid))
                self._due[uid] = time.monotonic() + (_FRESH_SECONDS if found else _UNNAMED_FRESH_SECONDS)
                self._changed.notify_all()
