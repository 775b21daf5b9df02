"""What the executor, a keeper and a guest's first process say to each other.

The executor gives a keeper orders of one byte each, and the keeper answers with lines. Each guest has a second
socket, its gate. The guest's first process writes its PID there once it is contained, and waits for a `LaunchPlan`.
The gate then closes, which says that the command runs, or carries back a `CannotRun`. A guest with a set-up or an
image first writes `PREPARING` there, since those may take any time.
"""

from __future__ import annotations

import marshal
import os

# A keeper exits unless the executor that starts it has this version. The code on disk may be newer than the executor.
VERSION = "4"

# Orders. FORK is made by `encode_fork`, and carries three descriptors: the gate, and the guest's output and errors.
FORK, TERMINATE, KILL, ALIVE = b"F", b"T", b"K", b"."
PAUSE, CONTINUE = b"P", b"C"
# What is left of the guest is killed and holds no GPU, so claims need not wait for it.
HARMLESS = b"H"
# The first words of the keeper's lines. EXITED is followed by the code, and OVER by the cap.
# GONE is followed by the most resident bytes that any one process of the guest had.
EXITED, STALLED, OVER, GONE = b"exited", b"stalled", b"over", b"gone"
PREPARING = b"preparing"

# A keeper's socket for sending the listener of its `allocation_filter`.
LISTENER_DESCRIPTOR = 3

# A keeper kills its guest when it has had no order for this long.
SILENCE_SECONDS = 5.0

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal, TypedDict

    from sublet_executor.keeper.like_shell import ShellPlan

    class Rank(TypedDict):
        env: dict[str, str]
        cores: list[int]

    class MpiPlan(TypedDict):
        node: int
        nodes: int
        # Where the first node listens.
        address: str
        port: int
        secret: str
        # The lease's own folder, and the files to write there, by name.
        folder: str
        files: dict[str, str]
        # For mpirun. A job's own variables override `defaults`, but not `env`.
        arguments: list[str]
        defaults: dict[str, str]
        env: dict[str, str]

    class Environment(TypedDict):
        # The user's cache, and the home that is deleted with the lease.
        cache: str | None
        lease_home: str | None
        setup: str | None
        image: str | None
        # The hosts that a set-up or a pull may reach. None if the guest has a network of its own.
        registries: list[str] | None
        # Whether the working folder is this attempt's own copy.
        is_own_copy: bool
        # Folders that others write while a set-up runs: the job's kept folders, and the node's own.
        kept: list[str]
        nodes_folders: list[str]
        # For an image: what all tasks and attempts of one submission share here, and what is shown inside.
        submission: str
        apptainer: str | None
        driver_files: list[str]
        shown: list[str]

    class LaunchPlan(TypedDict):
        command: list[str]
        cwd: str | None
        env: dict[str, str]
        # The user's own home, which replaces the lease's as HOME if the account can write there.
        own_home: str | None
        # The variable that marks a process as this node's guest. It is in `env` too.
        mark: dict[str, str]
        # With an allowlist of programs, the job's variables are checked, and the node's PATH replaces the job's.
        allowlist: list[str] | None
        job_variables: list[str]
        node_path: str
        shell: ShellPlan
        # UID, GID and further groups. None is the node's own account.
        account: tuple[int, int, tuple[int, ...]] | None
        low_priority: bool
        # Each kept folder that the guest cannot write on the host, with the folder of the lease's to put there.
        stand_ins: list[tuple[str, str]]
        cgroup_writes: list[tuple[str, str]]
        cores: list[int]
        ranks: list[Rank] | None
        mpi: MpiPlan | None
        environment: Environment
        # A name in `RUNTIMES`, and what that runtime's `options` returned.
        runtime: str
        runtime_options: Any

    StartFailure = Literal["could_not_start", "not_allowed", "refused", "setup_failed"]


class CannotRun(Exception):
    """Why a command did not execute: the text for the user, the lease's end reason, and a shell's exit code."""

    def __init__(self, text: str, reason: StartFailure = "could_not_start", exit_code: int = 126) -> None:
        self.text, self.reason, self.exit_code = text, reason, exit_code

    def encode(self) -> bytes:
        return os.fsencode(f"{self.reason} {self.exit_code} {self.text}").replace(b"\n", b" ")

    @classmethod
    def decode(cls, line: bytes) -> CannotRun:
        word, code, text = line.decode(errors="replace").split(" ", 2)
        reasons: tuple[StartFailure, ...] = ("not_allowed", "refused", "setup_failed")
        return cls(text, next((it for it in reasons if it == word), "could_not_start"), int(code))


def encode_fork(memory_bytes: int, processes: int) -> bytes:
    """Make the order to fork a guest, with the caps that the keeper is to watch. Zero is no cap."""
    return b"%s%d,%d;" % (FORK, memory_bytes, processes)


def decode_fork(orders: bytes) -> tuple[int, int]:
    memory_bytes, processes = orders.removeprefix(FORK).partition(b";")[0].split(b",")
    return int(memory_bytes), int(processes)


def encode_plan(plan: LaunchPlan) -> bytes:
    """Make a plan into one line. Both ends run the same Python, and `marshal` needs no import, unlike `json`."""
    return marshal.dumps(plan).hex().encode()  # type: ignore[arg-type]


def decode_plan(line: bytes) -> LaunchPlan:
    plan: LaunchPlan = marshal.loads(bytes.fromhex(line.decode()))
    return plan
