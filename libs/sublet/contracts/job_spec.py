"""The fields that describe a job. A new field is declared here, once.

    RunSpec -> Launch
            -> JobSpec -> Submission
                       -> Job

A new field's default must mean "as before", because a field at its default is not sent to the node.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sublet.contracts.environments import check_environment
from sublet.contracts.snapshots import SentFolder

Pin = Literal["uuid", "index"]
Label = Annotated[str, Meta(max_length=200)]

# The node sets these for each attempt.
GUEST_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "SUBLET_JOB_ID",
    "SUBLET_ATTEMPT",
    "SUBLET_CHECKPOINT_DIR",
    "SUBLET_GUEST_OF",
    "TRACEPARENT",
)

# A job's input is part of its record, which is stored again at each change of its state.
MAX_STDIN_BYTES = 64 * 1024
STDIN_TOO_LARGE = (
    f"standard input is over {MAX_STDIN_BYTES // 1024} KiB, which is the most that goes with a job; "
    "have the job read a file, as in: -- sh -c 'wc -l < FILE', or add </dev/null if it needs no input"
)


def check_kept_folders(folders: tuple[str, ...]) -> None:
    """Raise `ValueError` unless each is a plain path beneath the working folder, and none holds another."""
    for number, path in enumerate(folders):
        if "\0" in path or {"", ".", ".."}.intersection(path.split("/")):
            advice = "name one inside it, like out or runs/a, or give another --cwd"
            raise ValueError(
                f"cannot keep {path[:80]!r}, which is not a folder inside the working folder; {advice}"
            )
        for other in folders[:number]:
            if f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/"):
                raise ValueError(f"the kept folders {other[:80]!r} and {path[:80]!r} overlap; leave one out")


class RunSpec(Struct, frozen=True, kw_only=True):
    """The fields of a job that reach its node."""

    command: tuple[str, ...]
    cwd: str | None = None
    # What each attempt reads on standard input.
    stdin: bytes | None = None
    env: dict[str, str] = {}
    pin: Pin | None = None
    # Caps on the host's cores and memory. Null takes the node's default.
    cpus: Annotated[float, Meta(ge=0.01, le=10**6)] | None = None
    memory_bytes: Annotated[int, Meta(ge=2**24, le=2**60)] | None = None
    # Folders to save, restore and keep, relative to `cwd`.
    keep: Annotated[tuple[Annotated[str, Meta(max_length=1000)], ...], Meta(max_length=16)] = ()
    # Each attempt runs in a copy of this folder. `cwd` then names a folder inside the original.
    sync: SentFolder | None = None
    # A shell command that runs first, unless the node has cached its result, and the image that both run in.
    setup: Annotated[str, Meta(min_length=1, max_length=10_000)] | None = None
    image: Annotated[str, Meta(min_length=1, max_length=1000)] | None = None

    def validate(self) -> None:
        """Raise `ValueError` for a mistake that the fields' types do not catch."""
        if any("\0" in text for text in (*self.command, *self.env, *self.env.values(), self.cwd or "")):
            raise ValueError("`command`, `cwd` and `env` cannot hold a NUL character")
        if self.command and not self.command[0]:
            raise ValueError("the first word of `command` is empty; it must name a program")
        if len(self.stdin or b"") > MAX_STDIN_BYTES:
            raise ValueError(STDIN_TOO_LARGE)
        if self.cwd is not None and not self.cwd.startswith("/"):
            raise ValueError("`cwd` must be an absolute path")
        for name in self.env:
            if not name or "=" in name:
                raise ValueError(f"{name!r} in `env` is not a variable's name")
            if name in GUEST_VARIABLES:
                raise ValueError(f"{name} is set by Sublet for each attempt; leave it out of `env`")
        check_kept_folders(self.keep)
        if self.sync and self.sync.within(self.cwd) is None:
            raise ValueError("the working folder is outside the folder that --sync sends; leave out --cwd")
        check_environment(self.setup, self.image)


class JobSpec(RunSpec, frozen=True, kw_only=True):
    """The fields that a job keeps as they were submitted. Only the scheduler reads those declared here."""

    name: Label | None = None
    # Only a label. Who submitted the job comes from the credential.
    owner: Label | None = None
    gpus: Annotated[int, Meta(ge=1, le=1024)] = 1
    gpu_memory_bytes: Annotated[int, Meta(ge=0, le=2**60)] | None = None
    gpu_model: Label | None = None
    # The only nodes to run on, and nodes to avoid. Admission expands lists and ranges, like "a,gpu[1-4]".
    node: Annotated[tuple[str, ...], Meta(max_length=1000)] = ()
    exclude: Annotated[tuple[str, ...], Meta(max_length=1000)] = ()
    # The time limit of each attempt. Null or 0 is none.
    ttl_seconds: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    retries: Annotated[int, Meta(ge=0, le=1000)] = 0
    requeue: bool = True
    after: Annotated[tuple[Label, ...], Meta(max_length=1000)] = ()
    # Among the user's own jobs, the higher goes first.
    priority: Annotated[int, Meta(ge=-(10**9), le=10**9)] = 0
    # A user who submits with the same key again gets the first job, and no new one.
    key: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    # Whom to tell when it ends: "mail", an address, or a webhook's URL.
    notify: Annotated[tuple[Annotated[str, Meta(max_length=1000)], ...], Meta(max_length=4)] = ()


def spec_values(source: RunSpec, spec: type[RunSpec]) -> dict[str, Any]:
    """The values in `source` of every field of `spec`, for copying to the next hop."""
    return {name: getattr(source, name) for name in spec.__struct_fields__}
