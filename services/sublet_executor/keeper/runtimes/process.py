"""The `Runtime` interface, and the plainest runtime: a process on the host."""

from __future__ import annotations

import os

from sublet.errors import SubletError
from sublet_executor.keeper.protocol import CannotRun
from sublet_executor.keeper.runtimes import stand_in_mounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import NotRequired, TypedDict

    from sublet.config.schema import Config
    from sublet.contracts.gpus import Gpu
    from sublet.contracts.leases import Launch
    from sublet_executor.keeper.protocol import LaunchPlan

    class Guest(TypedDict):
        """What a runtime is told of one lease."""

        launch: Launch
        gpus: Sequence[Gpu]
        # The lease's own folders, and those that hold other leases'.
        checkpoint: str | None
        temporary: str | None
        others: Sequence[str]
        # The user's cache, if the lease has it.
        cache: NotRequired[str | None]
        # The account's home, if the account is the user's own.
        own_home: str | None
        # Zero is no cap.
        memory_bytes: int


class Unavailable(SubletError):
    """A runtime cannot work on this host. The text says why, and after a semicolon how to mend it."""


class Runtime:
    """A way to run a guest. A subclass overrides whatever differs from a process on the host.

    The executor makes one instance, and asks it for each lease's `options`. The class methods are called later,
    in the order below, by the guest's first process, which finds those options in its plan.
    """

    name: str
    # Whether a lease has its own /dev/shm, and CUDA finds only the leased GPUs, and so numbers only those.
    is_sandbox = False
    has_network = True

    @classmethod
    def set_up(
        cls, config: Config, secret_files: Sequence[str], try_as: tuple[int, int] | None
    ) -> Runtime | None:
        """Return None if the settings turn the runtime off. Raises `Unavailable` if it fails for this UID and GID."""
        return cls()

    def accepts(self, launch: Launch) -> bool:
        """Whether to run this job. One that is not accepted goes to the next runtime, and at last to the host."""
        return True

    def options(self, guest: Guest) -> object:
        """Describe one lease in plain data."""

    def view(self, guest: Guest) -> list[tuple[str, str]] | None:
        """The rules by which the guest sees the host's folders, as in `sandbox_mounts`. None is all of them."""
        return None

    @classmethod
    def prepare_as_root(cls, plan: LaunchPlan, uid: int, gid: int) -> None:
        """Do what needs root. This is called only if the guest is about to switch to another account."""

    @classmethod
    def enter(cls, plan: LaunchPlan) -> None:
        """Choose the home and enter the working folder, under the guest's account. Raises `CannotRun`."""
        cwd, env, home = plan["cwd"], plan["env"], plan["own_home"]
        if home and os.path.isdir(home) and os.access(home, os.W_OK):
            env["HOME"] = home
        try:
            os.chdir(cwd or (env["HOME"] if os.access(env.get("HOME", ""), os.X_OK) else "/"))
        except OSError as error:
            advice = "give --cwd a folder that the job's account can enter on the node"
            raise CannotRun(f"cannot enter the working folder {cwd}: {error.strerror}; {advice}") from None
        env["PWD"] = cwd or os.getcwd()

    @classmethod
    def find_program(cls, name: str, env: dict[str, str]) -> str:
        """Search PATH as a shell would. Raises `FileNotFoundError`."""
        candidates = [name] if "/" in name else [f"{it or '.'}/{name}" for it in env["PATH"].split(":")]
        for path in candidates:
            if os.access(path, os.X_OK) and os.path.isfile(path):
                return path
        files = [path for path in candidates if os.path.isfile(path)]
        if not files and not os.path.lexists(candidates[0]):
            raise FileNotFoundError
        return (files or candidates)[0]

    @classmethod
    def isolate(cls, plan: LaunchPlan, programs: list[str]) -> None:
        """Cut the lease off from the host, once for all its ranks. It may return in a child. Raises `CannotRun`."""

    @classmethod
    def execute(cls, plan: LaunchPlan, program: str, command: list[str], env: dict[str, str]) -> None:
        """Replace this process with the command. With ranks, each rank's process calls this."""
        os.execve(program, command, env)


class ProcessRuntime(Runtime):
    name = "process"

    @classmethod
    def isolate(cls, plan: LaunchPlan, programs: list[str]) -> None:
        if plan["stand_ins"]:
            cwd = os.getcwd()
            try:
                stand_in_mounts.take_own_mounts()
            except OSError as error:
                raise CannotRun(
                    f"cannot write to the kept folder {plan['stand_ins'][0][0]}, nor mount another there "
                    f"({error.strerror}); give a --cwd that the job can write to"
                ) from None
            stand_in_mounts.mount_all(plan["stand_ins"])
            os.chdir(cwd)
