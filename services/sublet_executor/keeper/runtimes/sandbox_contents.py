"""Decides which folders and devices a lease's sandbox shows. It runs in the executor, and opens no user's path."""

from __future__ import annotations

import os

from sublet.errors import SubletError
from sublet.host import paths
from sublet_executor.keeper.runtimes.sandbox_mounts import is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from sublet.config.schema import Config
    from sublet.contracts.gpus import Gpu
    from sublet_executor.keeper.runtimes.process import Guest
    from sublet_executor.keeper.runtimes.sandbox_mounts import Rule

_USER = "{user}"
SYSTEM = (
    *("/usr", "/etc", "/opt", "/sys", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store"),
    # With these, accounts from LDAP have names.
    *("/var/lib/sss/mc", "/var/lib/sss/pipes/nss"),
)
# The folders that each lease has its own of, with their names in its temporary folder.
PRIVATE = {"/tmp": "tmp", "/var/tmp": "var-tmp"}
# It is the same on every node, since some trainers remember where they saved.
CHECKPOINT_PATH = "/run/checkpoint"
_HOMES = ("/home", "/root")
_NAMES_FOR_HOMES = ("home", "homes", "users")
_SUBLETS_SETTINGS = "/etc/sublet"
_DEVICES = (
    "/dev/nvidiactl",
    "/dev/nvidia-uvm",
    "/dev/nvidia-uvm-tools",
    "/dev/nvidia-modeset",
    "/dev/gdrdrv",
)
# These lead to other hosts.
_NETWORK_DEVICES = ("/dev/infiniband", "/dev/nvidia-caps-imex-channels")


def _absolute(setting: str, folders: Sequence[str]) -> list[str]:
    for path in folders:
        if not path.startswith("/") or "\0" in path:
            raise SubletError(f"{setting}: {path!r} is not an absolute path; write it like /scratch/{_USER}")
    return [os.path.normpath(f"/{path.lstrip('/')}") for path in folders]


class SandboxContents:
    def __init__(self, config: Config, secret_files: Sequence[str]) -> None:
        self._network = config.guests.network
        self._readable = _absolute("guests.readable", config.guests.readable)
        self._writable = _absolute("guests.writable", config.guests.writable)
        for path in self._readable:
            if above := self._writable_above(path):
                raise SubletError(
                    f"guests.readable: {path} is inside {above}, which guests may write; leave one of them out"
                )
        node_dir = os.path.abspath(config.node.directory)
        self._simulated = os.path.join(os.path.realpath(node_dir), paths.SIMULATED_DIR)
        secrets = (node_dir, _SUBLETS_SETTINGS, *secret_files, *filter(None, [config.checkpoints.shared]))
        self._secrets = list(map(os.path.abspath, secrets))

    def _writable_above(self, path: str) -> str | None:
        """A guest could put a link at such a path, and so choose what the next sandbox shows."""
        return next((it for it in self._writable if it != path and is_within(path, it)), None)

    def users_folders(self, user: str) -> list[tuple[str, str]]:
        """Each writable folder of the user's own, after the part of its path that ends with the user's name."""
        found = []
        for template in self._writable:
            above, named, rest = template.partition(_USER)
            if named:
                top = above + named + rest.partition("/")[0]
                found.append((top.replace(_USER, user), template.replace(_USER, user)))
        return found

    def rules(self, guest: Guest) -> list[Rule]:
        user, home = guest["launch"].user, guest["own_home"]
        readable = [it.replace(_USER, user) for it in self._readable]
        writable = [it.replace(_USER, user) for it in self._writable if not self._writable_above(it)]
        rules: list[Rule]
        if home is None:
            # A folder that holds every user's shows only this user's, even inside a folder that is shown.
            named = (it for it in (*self._readable, *self._writable) if _USER in it)
            emptied = {os.path.dirname(it.partition(_USER)[0]) for it in named} - {"/"}
            rules = [(path, "read") for path in SYSTEM]
        else:
            beside = os.path.dirname(home)
            emptied = {*_HOMES, *([beside] if os.path.basename(beside).lower() in _NAMES_FOR_HOMES else ())}
            rules = [("/", "write"), ("/sys", "read")]
            # The rest is in sight already, and stays writable if the account may write it.
            unseen = (*emptied, *PRIVATE, "/run", "/dev")
            readable = [
                path
                for path in readable
                if any(is_within(path, it) for it in unseen) and not is_within(path, home)
            ]
            writable += [home] if home not in ("/", "/run", "/dev", "/proc", *unseen) else []
        rules += [(path, "hide") for path in (*sorted(emptied), "/var/run")]
        rules += [(path, f"{guest['temporary']}/{name}") for path, name in PRIVATE.items()]
        rules += [("/etc/resolv.conf", "read")] if self._network else []  # it is often a link into /run
        rules += [(path, "read") for path in readable] + [(path, "write") for path in writable]
        rules += [(path, "hide") for path in (*self._secrets, *guest["others"])]
        rules += [(path, "write") for path in (guest["temporary"], guest.get("cache")) if path]
        rules += [(CHECKPOINT_PATH, guest["checkpoint"])] if guest["checkpoint"] else []
        return rules + self._devices(guest["gpus"])

    def _devices(self, gpus: Sequence[Gpu]) -> list[Rule]:
        real = [f"/dev/nvidia{gpu.minor_number}" for gpu in gpus if not gpu.simulated]
        real += [*_DEVICES, *(_NETWORK_DEVICES if self._network else ())] if real else []
        simulated = [f"{self._simulated}/{gpu.index}_{gpu.uuid}" for gpu in gpus if gpu.simulated]
        return [(path, "device") for path in real] + [(path, "write") for path in simulated]
