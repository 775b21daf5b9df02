"""Whose jobs this node runs, as whom, and in which runtimes. An unsafe setting stops the node from starting."""

import logging
import os
import pwd
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from sublet.config.schema import Config
from sublet.errors import SubletError
from sublet_executor.keeper.runtimes.process import Runtime, Unavailable
from sublet_executor.keeper.runtimes.registry import RUNTIMES

log = logging.getLogger(__name__)


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str

    @property
    def ids(self) -> tuple[int, int]:
        return self.uid, self.gid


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
        # Why a fleet's node lends with no sandbox, and after a semicolon how to mend that.
        self.no_sandbox: str | None = None
        # Whether each lease gets a home of its own. Under `sublet up`, a plain job has its user's.
        self.gives_homes = not personal or bool(config.guests.sandbox)
        self._homes: dict[str, str] = {}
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
        if not personal and config.guests.sandbox is False:
            self.no_sandbox = "guests.sandbox is off; remove that setting"
        self._homes = self._own_homes(shared=bool(config.guest_user))
        self._set_up_runtimes(config, personal, secret_files)

    @property
    def guest_uids(self) -> set[int]:
        return {account.uid for account in (self._shared, *self._own.values()) if account}

    def serves(self, user: str) -> bool:
        return self.users is None or user in self.users

    def account_of(self, user: str) -> Account | None:
        return self._own.get(user, self._shared)

    def own_home_of(self, user: str) -> str | None:
        """The home of the user's account, if no other user's guests run under that account."""
        return self._homes.get(user)

    def _own_homes(self, shared: bool) -> dict[str, str]:
        accounts = [*self._own.values(), *([self._shared] if shared else ())]
        uids = [it.uid if it else None for it in accounts]
        return {
            user: os.path.normpath(it.home if it else os.path.expanduser("~"))
            for user, it in self._own.items()
            if uids.count(it.uid if it else None) == 1
        }

    def _set_up_runtimes(self, config: Config, personal: bool, secret_files: Sequence[str]) -> None:
        by_default = config.guests.sandbox is None
        if by_default:
            config = replace(config, guests=replace(config.guests, sandbox=not personal))
        anyone = self._shared or next(iter(self._own.values()), None)
        for kind in RUNTIMES.values():
            try:
                if runtime := kind.set_up(config, secret_files, (anyone.uid, anyone.gid) if anyone else None):
                    self.runtimes.append(runtime)
            except Unavailable as error:
                if personal:
                    raise
                if not (by_default and config.trust_guests):
                    first = "" if by_default else "remove guests.sandbox and "
                    raise SubletError(
                        f"{error}. To lend with no sandbox, {first}set trust_guests = true"
                    ) from None
                self.no_sandbox = str(error)
                log.warning("lending with no sandbox, as trust_guests allows", extra={"error": str(error)})

    def _check_safety(self, config: Config, secret_files: Sequence[str]) -> None:
        if os.geteuid() == 0 and not (config.guest_user or self._own):
            raise SubletError(
                "a node that runs as root lends only under other accounts; "
                "set guest_user to an ordinary account, or guest_users to each user's own"
            )
        if config.guests.sandbox is False and not config.trust_guests:
            raise SubletError(
                "with guests.sandbox off, guests could reach the owner's files and GPUs, and each other; "
                "remove that setting, or set trust_guests = true"
            )
        for path in secret_files:
            with suppress(FileNotFoundError):
                if os.stat(path).st_mode & 0o077 or os.stat(path).st_uid in self.guest_uids:
                    raise SubletError(
                        f"guests could read the secrets in {path}; run: chown $(id -u) {path} && chmod 600 {path}"
                    )
