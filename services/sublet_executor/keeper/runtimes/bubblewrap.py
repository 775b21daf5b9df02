"""The runtime that puts a lease in a bubblewrap sandbox."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from sublet.host import processes
from sublet_executor.keeper.protocol import CannotRun
from sublet_executor.keeper.runtimes import sandbox_contents, sandbox_mounts, stand_in_mounts
from sublet_executor.keeper.runtimes.process import Runtime, Unavailable
from sublet_executor.keeper.runtimes.sandbox_process import NoSandbox, Sandbox

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import TypedDict

    from sublet.config.schema import Config
    from sublet_executor.keeper.protocol import LaunchPlan
    from sublet_executor.keeper.runtimes.process import Guest

    class _Options(TypedDict):
        # bubblewrap, with its arguments other than mounts.
        command: list[str]
        rules: list[sandbox_mounts.Rule]
        shm_bytes: int
        users_folders: list[tuple[str, str]]
        lease_folders: list[str]


_ISOLATION = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-cgroup-try", "--cap-drop", "ALL")
# A job may start in one of these, though the sandbox has its own.
_IN_EVERY_SANDBOX = ("/", "/dev/shm", *sandbox_contents.PRIVATE)
_SHOW_IT = "ask the admin to list its folder in guests.readable or guests.writable"
# Signs of the node's own passing trouble, which sends the job back to the queue. bubblewrap reports only in words.
_SHORTAGES = ("ENOSPC", "No space left", "Too many open files", "temporarily unavailable", "Cannot allocate")
_MODPROBE_SECONDS = 30
_APPARMOR_SWITCH = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
_APPARMOR_FIX = (
    "load AppArmor's profile bwrap-userns-restrict on the host: sudo apt install apparmor-profiles && sudo ln -s "
    "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && sudo systemctl reload apparmor"
)


def _fix_for(problem: str) -> str:
    if "mount proc" in problem:
        return "this container covers parts of /proc, so mount the host's /proc at /run/host-proc as well"
    if processes.read(_APPARMOR_SWITCH).strip() == b"1":
        return _APPARMOR_FIX
    return (
        "allow unprivileged user namespaces (sysctl user.max_user_namespaces, and on Ubuntu the AppArmor profile "
        "bwrap-userns-restrict), and run a container with seccomp and AppArmor unconfined"
    )


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


class BubblewrapRuntime(Runtime):
    name = "bubblewrap"
    is_sandbox = True

    @classmethod
    def set_up(
        cls, config: Config, secret_files: Sequence[str], try_as: tuple[int, int] | None
    ) -> Runtime | None:
        return cls(config, secret_files, try_as) if config.guests.sandbox else None

    def __init__(self, config: Config, secret_files: Sequence[str], try_as: tuple[int, int] | None) -> None:
        import shutil  # only the executor needs these two
        import subprocess

        self.has_network = config.guests.network
        self._contents = sandbox_contents.SandboxContents(config, secret_files)
        if (program := shutil.which("bwrap")) is None:
            raise Unavailable("the sandbox needs bubblewrap; install it: sudo apt install bubblewrap")
        self._command = [program, *_ISOLATION, *(() if self.has_network else ("--unshare-net",))]
        code = f"import sys; sys.path += {sys.path!r}; from {__package__}.sandbox_trial import main; main()"
        trial = [sys.executable, "-I", "-S", "-c", code, ":".join(map(str, try_as or ())), *self._command]
        tried = subprocess.run(trial, capture_output=True)
        if tried.returncode:
            problem = " ".join(tried.stderr.decode(errors="replace").replace(";", ",").split())
            raise Unavailable(f"the sandbox does not work here ({problem}); {_fix_for(problem)}")
        self._can_size = b"--size" in subprocess.run([program, "--help"], capture_output=True).stdout
        # CUDA makes this device when it first needs it, but cannot from inside a sandbox.
        if not (config.node.simulate or os.path.exists("/dev/nvidia-uvm")):
            with suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(
                    ["nvidia-modprobe", "-u", "-c=0"], capture_output=True, timeout=_MODPROBE_SECONDS
                )

    def options(self, guest: Guest) -> _Options:
        return {
            "command": self._command,
            "rules": self._contents.rules(guest),
            "shm_bytes": guest["memory_bytes"] if self._can_size else 0,
            "users_folders": self._contents.users_folders(guest["launch"].user),
            "lease_folders": [it for it in (guest["checkpoint"], guest["temporary"]) if it],
        }

    def view(self, guest: Guest) -> list[sandbox_mounts.Rule]:
        return self._contents.rules(guest)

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
        for folder in options["lease_folders"]:
            if not os.path.isdir(folder):
                advice = (
                    "ask the admin to run chmod o+x on the folders above it, or to set checkpoints.scratch"
                )
                raise CannotRun(f"the guest's account cannot reach its own folder {folder}; {advice}")
        super().enter(plan)

    @classmethod
    def isolate(cls, plan: LaunchPlan, programs: list[str]) -> None:
        """The working folder and the programs were found on the host. Each must be the same file inside."""
        options: _Options = plan["runtime_options"]
        cwd = os.getcwd()
        wanted = {path: (_identity(path), os.path.realpath(path)) for path in (cwd, *programs)}
        for inside, source in plan["stand_ins"]:
            if sandbox_mounts.is_within(cwd, source):  # the job's copy of its sent folder
                cwd = plan["env"]["PWD"] = inside + cwd.removeprefix(source)
                wanted[cwd] = wanted[os.getcwd()]
        # bubblewrap can make the way to a mount only in folders of its own.
        on_the_host = [it for it in plan["stand_ins"] if sandbox_mounts.is_shown(options["rules"], it[0])]
        rules = options["rules"] + [it for it in plan["stand_ins"] if it not in on_the_host]
        cwd_inside = None

        def mount_stand_ins() -> None:
            nonlocal cwd_inside
            cwd_inside = _identity(cwd)
            stand_in_mounts.mount_all(on_the_host)

        try:
            mounts = sandbox_mounts.arguments(rules, options["shm_bytes"])
            sandbox = Sandbox([*options["command"], *mounts], plan["mark"])
            sandbox.join(mount_stand_ins)
        except (NoSandbox, OSError) as error:
            text = f"the node cannot make the job's sandbox: {error}"
            raise CannotRun(
                text, "refused" if any(it in text for it in _SHORTAGES) else "could_not_start"
            ) from None
        if cwd not in _IN_EVERY_SANDBOX and cwd_inside != wanted[cwd][0]:
            if plan["cwd"]:
                advice = (
                    "ask the admin to list it in guests.readable or guests.writable, or give another --cwd"
                )
                raise CannotRun(f"the node's sandbox hides the working folder {cwd}; {advice}")
            cwd = "/"
        os.chdir(cwd)
        if _identity(plan["env"]["PWD"]) != _identity(cwd):  # it leads through a link that is not shown
            plan["env"]["PWD"] = cwd
        for program in programs:
            identity, real = wanted[program]
            if _identity(program) != identity:
                hidden = real if os.path.islink(program) else os.path.abspath(program)
                raise CannotRun(f"the node's sandbox hides the program {hidden}; {_SHOW_IT}", exit_code=127)
        sandbox.continue_inside()

    @classmethod
    def execute(cls, plan: LaunchPlan, program: str, command: list[str], env: dict[str, str]) -> None:
        try:
            super().execute(plan, program, command, env)
        except FileNotFoundError:
            problem = f"cannot run {program}: the interpreter on its #! line is not in the node's sandbox"
            raise CannotRun(f"{problem}; if the node has it, {_SHOW_IT}", exit_code=127) from None
