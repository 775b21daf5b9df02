"""The arguments that put a guest in a bubblewrap sandbox."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sublet import paths
from sublet.contracts.gpus import Gpu
from sublet.errors import SubletError

if TYPE_CHECKING:
    from sublet.config import Config

_USER = "{user}"
_SHARED_DEVICES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
# An empty /run hides the sockets of daemons that would run things outside: Docker, systemd, D-Bus.
_BASE = ("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp", "--tmpfs", "/run")
_APART = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-cgroup-try")


class Sandbox:
    def __init__(self, config: Config, secret_files: Sequence[str], try_as: tuple[int, int] | None) -> None:
        program = shutil.which("bwrap")
        if program is None:
            raise SubletError("guests.sandbox needs bubblewrap; install it: sudo apt install bubblewrap")
        self.program = program
        self._writable = config.guests.writable
        if relative := [path for path in self._writable if not path.startswith("/")]:
            raise SubletError(
                f"guests.writable: {relative[0]!r} is not an absolute path; write it like /scratch/{_USER}"
            )
        self._simulated = os.path.join(os.path.realpath(config.node.directory), paths.SIMULATED_DIR)
        # Each with whether it is a folder. The guest's own process leaves out those that it cannot reach anyway.
        self.hidden = [(os.path.realpath(config.node.directory), True)]  # which may not have been made yet
        self.hidden += [(os.path.realpath(it), os.path.isdir(it)) for it in secret_files]
        resolver = os.path.realpath("/etc/resolv.conf")
        network = ["--ro-bind-try", resolver, resolver] if config.guests.network else ["--unshare-net"]
        self._always = [*_BASE, *_APART, *network]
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

    def mounts(self, user: str) -> list[str]:
        """The system, and this user's folders. The folder that holds every user's shows only this one's."""
        arguments = list(self._always)
        for parent in sorted(
            {os.path.dirname(it.partition(_USER)[0]) for it in self._writable if _USER in it} - {"/"}
        ):
            arguments += ["--tmpfs", parent]
        for template in self._writable:
            folder = template.replace(_USER, user)
            arguments += ["--bind-try", folder, folder]
        return arguments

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
