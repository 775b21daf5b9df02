"""Whose jobs this node runs, as whom, and in which runtimes. An unsafe setting stops the node from starting."""

import os
import pwd
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from sublet.config.schema import Config
from sublet.errors import SubletError
from sublet_executor.keeper.runtimes.process import Runtime
from sublet_executor.keeper.runtimes.registry import RUNTIMES


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


def _account(setting: str, name: str) -> Account | None:
    """Look up an account for guests. Returns None if it is the node's own."""
    try:
        found = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, ValueError, OverflowError):
        raise SubletError(
            f"{setting}: there is no account {name!r} here; make it with useradd --system"
        ) from None
    if 0 in (found.pw_uid, found.pw_gid):
        raise SubletError(f"{setting}: a guest never runs as root, or in its group; name an ordinary account")
    if found.pw_uid == os.geteuid():
        return None
    if os.geteuid() != 0:
        raise SubletError(
            f"{setting}: only root can run guests as {name}; run the node as root, or leave it out"
        )
    groups = tuple(gid for gid in os.getgrouplist(found.pw_name, found.pw_gid) if gid)
    return Account(found.pw_name, found.pw_uid, found.pw_gid, groups, found.pw_dir)


class GuestAccounts:
    def __init__(self, config: Config, personal: bool, on_a_bus: bool, secret_files: Sequence[str]) -> None:
        # Whose jobs are run. None is everybody's.
        self.users: tuple[str, ...] | None = config.node.users
        self.runtimes: list[Runtime] = []
        self._shared: Account | None = None
        self._own: dict[str, Account | None] = {}
        if not config.harvest.allow_exec:
            return
        self._shared = _account("guest_user", config.guest_user) if config.guest_user else None
        self._own = {user: _account(f"guest_users.{user}", name) for user, name in config.guest_users.items()}
        if not on_a_bus and self.users is None:
            self.users = (config.auth_user,)
        if self._own and not config.guest_user:
            self.users = tuple(user for user in self._own if self.users is None or user in self.users)
        if not personal:
            self._check_safety(config, secret_files)
        anyone = self._shared or next(iter(self._own.values()), None)
        for kind in RUNTIMES.values():
            if runtime := kind.set_up(config, secret_files, (anyone.uid, anyone.gid) if anyone else None):
                self.runtimes.append(runtime)

    @property
    def guest_uids(self) -> set[int]:
        return {account.uid for account in (self._shared, *self._own.values()) if account}

    def serves(self, user: str) -> bool:
        return self.users is None or user in self.users

    def account_of(self, user: str) -> Account | None:
        return self._own.get(user, self._shared)

    def _check_safety(self, config: Config, secret_files: Sequence[str]) -> None:
        if os.geteuid() == 0 and not (config.guest_user or self._own):
            raise SubletError(
                "a node that runs as root lends only under other accounts; "
                "set guest_user to an ordinary account, or guest_users to each user's own"
            )
        accounts = [self.account_of(user) for user in self.users or ()]
        several = self.users is None or len(self.users) > 1
        apart = bool(accounts) and len({it.uid for it in accounts if it}) == len(accounts)
        if several and not (apart or config.guests.sandbox or config.trust_guests):
            raise SubletError(
                "several users' guests would share one account, and could reach each other; give each their own in "
                "guest_users, set guests.sandbox, name the one user in node.users, or set trust_guests = true"
            )
        for path in secret_files:
            with suppress(FileNotFoundError):
                if os.stat(path).st_mode & 0o077 or os.stat(path).st_uid in self.guest_uids:
                    raise SubletError(
                        f"guests could read the secrets in {path}; run: chown $(id -u) {path} && chmod 600 {path}"
                    )
