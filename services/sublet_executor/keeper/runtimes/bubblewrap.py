"""The runtime that puts a guest in a bubblewrap sandbox."""

from __future__ import annotations

import os
from contextlib import suppress

from sublet.errors import SubletError
from sublet.host import paths
from sublet_executor.keeper.protocol import CannotRun
from sublet_executor.keeper.runtimes.process import Runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import TypedDict

    from sublet.config.schema import Config
    from sublet.contracts.gpus import Gpu
    from sublet.contracts.leases import Launch
    from sublet_executor.keeper.protocol import LaunchPlan

    class _Options(TypedDict):
        program: str
        sets_argv0: bool
        # Each writable folder of the user's own, after the part of its path that ends with the user's name.
        users_folders: list[tuple[str, str]]
        # Arguments for the system and the user's folders, and those for the lease's folders and devices.
        mounts: list[str]
        lease_mounts: list[str]
        # Paths, each with whether it is a folder. They are covered between those two sets of mounts.
        hidden: list[tuple[str, bool]]
        # The sandbox's own empty filesystems, on which a write must fail because it would be lost.
        read_only: list[str]


_USER = "{user}"
_SHARED_DEVICES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
# An empty /run hides the sockets of daemons that would run things outside: Docker, systemd, D-Bus.
_BASE = ("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/run")
# The only places where a guest can write what will not be kept.
_TEMPORARY = ("/tmp", "/dev/shm")
_NAMESPACES = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-cgroup-try")


class BubblewrapRuntime(Runtime):
    name = "bubblewrap"
    hides_other_gpus = True

    @classmethod
    def set_up(
        cls, config: Config, secret_files: Sequence[str], try_as: tuple[int, int] | None
    ) -> Runtime | None:
        return cls(config, secret_files, try_as) if config.guests.sandbox else None

    def __init__(self, config: Config, secret_files: Sequence[str], try_as: tuple[int, int] | None) -> None:
        import shutil  # only the executor needs these two
        import subprocess

        program = shutil.which("bwrap")
        if program is None:
            raise SubletError("guests.sandbox needs bubblewrap; install it: sudo apt install bubblewrap")
        self._program = program
        self.has_network = config.guests.network
        self._writable = list(map(os.path.normpath, config.guests.writable))
        if relative := [path for path in config.guests.writable if not path.startswith("/")]:
            raise SubletError(
                f"guests.writable: {relative[0]!r} is not an absolute path; write it like /scratch/{_USER}"
            )
        # A folder that holds every user's is replaced with an empty one, which then shows only this user's.
        parents = {os.path.dirname(it.partition(_USER)[0]) for it in self._writable if _USER in it}
        self._emptied = parents - {"/", *_TEMPORARY}
        node_dir = os.path.realpath(config.node.directory)  # which may not have been made yet
        self._simulated = os.path.join(node_dir, paths.SIMULATED_DIR)
        self._hidden = [(node_dir, True), *((os.path.realpath(it), os.path.isdir(it)) for it in secret_files)]
        resolver = os.path.realpath("/etc/resolv.conf")
        network = ["--ro-bind-try", resolver, resolver] if self.has_network else ["--unshare-net"]
        temporary = [word for folder in _TEMPORARY for word in ("--tmpfs", folder)]
        self._always = [*_BASE, *temporary, *_NAMESPACES, *network]
        uid, gid = try_as or (None, None)
        trial = [program, *self._always, "true"]
        tried = subprocess.run(trial, user=uid, group=gid, cwd="/", capture_output=True, text=True)
        if tried.returncode:
            raise SubletError(
                f"the sandbox does not work here ({tried.stderr.strip()}); allow unprivileged user namespaces"
            )
        self._sets_argv0 = b"--argv0" in subprocess.run([program, "--help"], capture_output=True).stdout

    def options(self, launch: Launch, gpus: Sequence[Gpu], own: list[str], others: Sequence[str]) -> _Options:
        mounts, users_folders = {parent: ["--tmpfs", parent] for parent in self._emptied}, []
        for template in self._writable:
            folder = template.replace(_USER, launch.user)
            above, named, rest = template.partition(_USER)
            mounts[folder] = ["--bind" if named else "--bind-try", folder, folder]
            if named:
                top = above + named + rest.partition("/")[0]
                users_folders.append((top.replace(_USER, launch.user), folder))
        lease_mounts = [word for folder in own for word in ("--bind", folder, folder)]
        for gpu in gpus:
            if gpu.simulated:
                folder = os.path.join(self._simulated, f"{gpu.index}_{gpu.uuid}")
                lease_mounts += ["--bind-try", folder, folder]
            else:
                for device in (*_SHARED_DEVICES, f"/dev/nvidia{gpu.minor_number}"):
                    lease_mounts += ["--dev-bind-try", device, device]
        return {
            "program": self._program,
            "sets_argv0": self._sets_argv0,
            "users_folders": users_folders,
            "mounts": [*self._always, *(word for folder in sorted(mounts) for word in mounts[folder])],
            "lease_mounts": lease_mounts,
            "hidden": sorted([*self._hidden, *((folder, True) for folder in others)]),
            "read_only": [it for it in ("/dev", "/run", *self._emptied) if it not in self._writable],
        }

    @classmethod
    def prepare_as_root(cls, plan: LaunchPlan, uid: int, gid: int) -> None:
        """Make the user's folders, since their parents may be writable only by root. `enter` tries again."""
        options: _Options = plan["runtime_options"]
        for top, _ in options["users_folders"]:
            with suppress(OSError):
                os.mkdir(top, 0o700)
                os.chown(top, uid, gid, follow_symlinks=False)

    @classmethod
    def enter(cls, plan: LaunchPlan) -> None:
        options: _Options = plan["runtime_options"]
        for top, folder in options["users_folders"]:
            try:
                if not os.path.isdir(top):  # the folder above it is the admin's to make, or to mount
                    os.mkdir(top, 0o700)
                os.makedirs(folder, 0o700, exist_ok=True)
            except OSError as error:
                advice = "ask the admin to make it, or to correct guests.writable"
                raise CannotRun(f"cannot make {folder}: {error.strerror}; {advice}") from None
        super().enter(plan)

    @classmethod
    def execute(cls, plan: LaunchPlan, program: str, command: list[str], env: dict[str, str]) -> None:
        """Pass the job's variables in a file. In bubblewrap's own environment they could load code outside."""
        options: _Options = plan["runtime_options"]
        arguments = list(options["mounts"])
        # A path needs no cover if the guest's account cannot reach it, or if it is inside a covered folder.
        covers: list[str] = []
        for path, is_folder in options["hidden"]:
            if os.path.exists(path) and not any(f"{path}/".startswith(f"{cover}/") for cover in covers):
                arguments += ["--tmpfs", path] if is_folder else ["--ro-bind", os.devnull, path]
                covers += [path] if is_folder else []
        arguments += options["lease_mounts"]
        visible = [it for it in options["read_only"] if not any(it.startswith(f"{top}/") for top in covers)]
        arguments += [word for folder in (*visible, *covers) for word in ("--remount-ro", folder)]
        arguments += ["--chdir", os.getcwd()]
        arguments += ["--argv0", command[0]] if options["sets_argv0"] else []
        for name, value in env.items():
            arguments += ["--setenv", name, value]
        descriptor = os.memfd_create("sandbox", 0)
        with open(descriptor, "wb", closefd=False) as file:
            file.write(b"".join(os.fsencode(argument) + b"\0" for argument in arguments))
            file.seek(0)
        bwrap = options["program"]
        os.execve(bwrap, [bwrap, "--args", str(descriptor), "--", program, *command[1:]], plan["mark"])
