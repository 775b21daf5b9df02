"""The arguments that put a guest in a bubblewrap sandbox."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sublet.contracts.gpus import Gpu
from sublet.errors import SubletError
from sublet.host import paths

if TYPE_CHECKING:
    from sublet.config.schema import Config

_USER = "{user}"
_SHARED_DEVICES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
# An empty /run hides the sockets of daemons that would run things outside: Docker, systemd, D-Bus.
_BASE = ("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/run")
# The only places where a guest can write what will not be kept.
_TEMPORARY = ("/tmp", "/dev/shm")
_APART = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-cgroup-try")


class Sandbox:
    def __init__(self, config: Config, secret_files: Sequence[str], try_as: tuple[int, int] | None) -> None:
        program = shutil.which("bwrap")
        if program is None:
            raise SubletError("guests.sandbox needs bubblewrap; install it: sudo apt install bubblewrap")
        self.program = program
        self._writable = list(map(os.path.normpath, config.guests.writable))
        if relative := [path for path in config.guests.writable if not path.startswith("/")]:
            raise SubletError(
                f"guests.writable: {relative[0]!r} is not an absolute path; write it like /scratch/{_USER}"
            )
        self._simulated = os.path.join(os.path.realpath(config.node.directory), paths.SIMULATED_DIR)
        # Each with whether it is a folder. The guest's own process leaves out those that it cannot reach anyway.
        self.hidden = [(os.path.realpath(config.node.directory), True)]  # which may not have been made yet
        self.hidden += [(os.path.realpath(it), os.path.isdir(it)) for it in secret_files]
        resolver = os.path.realpath("/etc/resolv.conf")
        network = ["--ro-bind-try", resolver, resolver] if config.guests.network else ["--unshare-net"]
        temporary = [word for folder in _TEMPORARY for word in ("--tmpfs", folder)]
        self._always = [*_BASE, *temporary, *_APART, *network]
        uid, gid = try_as or (None, None)
        tried = subprocess.run(
            [program, *self._always, "true"],
            user=uid,
            group=gid,
            cwd="/",
            capture_output=True,
            text=True,
            check=False,
        )
        if tried.returncode:
            raise SubletError(
                f"the sandbox does not work here ({tried.stderr.strip()}); allow unprivileged user namespaces"
            )
        self.sets_argv0 = (
            "--argv0"
            in subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
        )

    def own_folders(self, user: str) -> list[tuple[str, str]]:
        """Each writable folder that is this user's own, after the part of its path that ends with the user's name."""
        found = []
        for template in self._writable:
            above, named, rest = template.partition(_USER)
            if named:
                top = above + named + rest.partition("/")[0]
                found.append((top.replace(_USER, user), template.replace(_USER, user)))
        return found

    def mounts(self, user: str) -> list[str]:
        """The system, and this user's folders. The folder that holds every user's shows only this one's."""
        mounts = {parent: ["--tmpfs", parent] for parent in self._covered()}
        for template in self._writable:
            folder = template.replace(_USER, user)
            mounts[folder] = ["--bind" if _USER in template else "--bind-try", folder, folder]
        return [*self._always, *(word for folder in sorted(mounts) for word in mounts[folder])]

    def read_only(self) -> list[str]:
        """The sandbox's own empty filesystems, on which a write must fail because it would be lost."""
        return [folder for folder in ("/dev", "/run", *self._covered()) if folder not in self._writable]

    def _covered(self) -> set[str]:
        parents = {os.path.dirname(it.partition(_USER)[0]) for it in self._writable if _USER in it}
        return parents - {"/", *_TEMPORARY}

    def devices(self, gpus: Sequence[Gpu]) -> list[str]:
        arguments = []
        for gpu in gpus:
            if gpu.simulated:
                folder = os.path.join(self._simulated, f"{gpu.index}_{gpu.uuid}")
                arguments += ["--bind-try", folder, folder]
            else:
                for device in (*_SHARED_DEVICES, f"/dev/nvidia{gpu.minor_number}"):
                    arguments += ["--dev-bind-try", device, device]
        return arguments
