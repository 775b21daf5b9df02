"""The messages between the scheduler and an executor. Any message may arrive twice, late or never."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, ValidationError, json

from sublet.contracts.base import Id, Message, Text, UnixTime
from sublet.contracts.checkpoints import Checkpoint
from sublet.contracts.job_spec import RunSpec
from sublet.contracts.layouts import Ranks, Rendezvous
from sublet.contracts.lease_usage import StderrTail, Usage
from sublet.contracts.open_enum import Open
from sublet.contracts.snapshots import Period, Resume
from sublet.contracts.stored import NewerRecord, decode_stored

Outcome = Literal["released", "expired", "preempted", "failed"]
LeaseStatus = Literal["running", Outcome]
LeasePhase = Literal["starting", "running", "stopping", "returning"]
OwnerSignal = Literal["claim", "cuda_init", "training", "process"]
EndReason = Literal[
    "exited",  # the command ended by itself
    "cancelled",
    "could_not_start",
    "setup_failed",  # the job's set-up did not succeed, so its command never ran
    "wrong_gpu",  # the guest used a GPU outside its lease
    "not_allowed",  # the node does not run this command, or this user's jobs
    "over_limit",  # of memory, disk or processes
    "host_short",  # the host had too little memory or disk left for its owner
    "keeper_died",
    "not_kept",  # the command succeeded, but its results could not be saved
    "time_limit",  # the job's own limit
    "lease_cap",  # the node's limit, where leases are not renewed
    "not_renewed",
    "owner_resumed",
    "gpu_unreadable",
    "executor_stalled",
    "node_stopping",
    "drained",
    "quarantined",
    "gang_broken",  # one node of several took its lease back as the others started
    "refused",  # the command never ran
    "lost",  # nobody knows what the command did
]


class Launch(RunSpec, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """What to run in a lease. A field that is added here or to `RunSpec` becomes a feature (see `features`)."""

    job_id: str
    attempt: int
    user: str
    ranks: Ranks | None = None
    resume: Resume | None = None
    # What a node that runs version 0.1 saved is this object, or else is under `checkpoint_key` in the shared folder.
    checkpoint: Checkpoint | None = None
    shared_checkpoints: str | None = None
    checkpoint_key: str = ""
    # The lease on the attempt's first node. With one node, it is this lease.
    first_lease_id: str = ""
    # The guest is a worker of a `sublet.Executor`, which it reaches through a relay.
    relay: bool = False


class Drain(Struct, frozen=True):
    """An admin's order to lend nothing on one GPU, or on the whole node if `gpu` is null."""

    gpu: int | None
    reason: str
    # Let go of the driver too, so that the GPU can be reset.
    detach: bool = False
    # This was part of a drain of the whole node, until that drain was lifted from another GPU.
    of_node: bool = False

    def covers(self, index: int) -> bool:
        return self.gpu in (None, index)


class Command(Message, frozen=True):
    """A message from the scheduler. An executor ignores one whose epoch is below the newest that it has heard."""

    epoch: int


class Grant(Command, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A proposed lease. `start_id` and `node_clock` echo the executor's status, so it can judge the grant's age."""

    v: Annotated[int, Meta(le=1)] = 1
    lease_id: str
    gpus: tuple[str, ...]
    launch: Launch
    start_id: str
    node_clock: float
    duration_seconds: float
    time_limit_seconds: float | None = None


class UnreadableGrant(Command, frozen=True):
    """What a node makes of a grant that it does not fully understand. It is never sent. The node must refuse it."""

    lease_id: str
    detail: str


class Start(Command, frozen=True):
    """Start a reserved lease, now that every node of the job has reserved its part."""

    lease_id: str
    rendezvous: Rendezvous


class Renew(Command, frozen=True):
    """Let these leases run until `duration_seconds` after the echoed `node_clock`."""

    lease_ids: tuple[str, ...]
    start_id: str
    node_clock: float
    duration_seconds: float


class Release(Command, frozen=True):
    """Stop this lease, or never start it."""

    lease_id: str
    detail: str


class Recorded(Command, frozen=True):
    """This lease's outcome is in the journal: stop sending it."""

    lease_id: str


class SetDrains(Command, frozen=True):
    """All the drains that are in force on the node."""

    drains: tuple[Drain, ...]


class SetBreaker(Command, frozen=True):
    """The health checks that fail on so much of the fleet that they quarantine nothing."""

    overruled: tuple[str, ...]


class Hello(Command, frozen=True):
    """Send a status, and every outcome not yet recorded."""


class HeldLease(Struct, frozen=True):
    lease_id: Id
    gpus: Annotated[tuple[Id, ...], Meta(max_length=64)]
    phase: Open[LeasePhase]
    # The node started it itself, for its HTTP API or for a pulse. The scheduler leaves it alone.
    direct: bool = False
    cores: int = 0
    # Set once a lease with ranks is reserved.
    rendezvous: Rendezvous | None = None


class NodeLimits(Struct, frozen=True, kw_only=True):
    """What a node's settings and version allow a job. Null is no limit."""

    users: tuple[str, ...] | None = None
    cpus_per_gpu: float | None = None
    memory_per_gpu_bytes: int | None = None
    # The longest lease, on a node that does not renew leases.
    lease_seconds: float | None = None
    # Whether the ranks of a job can reach each other.
    network: bool = True
    features: tuple[str, ...] | None = None


class ExecutorStatus(Message, frozen=True, kw_only=True):
    """The executor's heartbeat. The scheduler answers with whatever the node has missed."""

    start_id: Id
    pid: int
    # The node's version of Sublet, and its `features.of_node`.
    version: Id | None = None
    features: Annotated[tuple[Id, ...], Meta(max_length=1000)] = ()
    node_clock: float
    lending: bool
    renews: bool
    max_lease_ttl_seconds: float
    leases: Annotated[tuple[HeldLease, ...], Meta(max_length=128)] = ()
    # Whose jobs the node runs. Null is everybody's.
    users: tuple[str, ...] | None = None
    # What comes with each leased GPU. Null is no cap.
    cpus_per_gpu: float | None = None
    memory_per_gpu_bytes: int | None = None
    overruled: tuple[str, ...] = ()
    # How many cores it lends to jobs with ranks, once it knows, and whether their ranks can reach each other.
    cores: Annotated[int, Meta(ge=0, le=2**16)] | None = None
    network: bool = True
    # Why it can start nothing just now.
    trouble: Text | None = None
    # The leases that have given their GPUs back, and whose outcomes wait for their last files to be saved.
    saving: Annotated[tuple[Id, ...], Meta(max_length=1000)] = ()
    # Why a lease's files are not being saved, by its id.
    unsaved: Annotated[dict[Id, Text], Meta(max_length=1000)] = {}
    # What each guest has used so far, by its lease's id.
    usage: Annotated[dict[Id, Usage], Meta(max_length=1000)] = {}

    @property
    def limits(self) -> NodeLimits:
        return NodeLimits(
            users=self.users,
            cpus_per_gpu=self.cpus_per_gpu,
            memory_per_gpu_bytes=self.memory_per_gpu_bytes,
            lease_seconds=None if self.renews else self.max_lease_ttl_seconds,
            network=self.network,
            features=self.features,
        )


class LeaseStarted(Message, frozen=True):
    lease_id: Id
    at: UnixTime


class LeaseEnded(Message, frozen=True, kw_only=True):
    """A lease's one outcome, sent until it is recorded. Its GPUs may still be held."""

    lease_id: Id
    status: Open[Outcome]
    reason: Open[EndReason]
    detail: Text
    node_clock: float
    ended_at: UnixTime
    started_at: UnixTime | None = None
    exit_code: Annotated[int, Meta(ge=0, le=255)] | None = None
    owner_signal: Open[OwnerSignal] | None = None
    output_chunks: int | None = None
    # Why its last files were not saved.
    unsaved: Text | None = None
    # When it could write to kept folders of the user's own.
    wrote: Period | None = None
    usage: Usage | None = None
    # For a failure, the last lines that it wrote to standard error.
    stderr_tail: StderrTail | None = None


class LeaseReturned(Message, frozen=True):
    """The guest is gone, and a later reading shows none of its memory."""

    lease_id: Id
    # The time from the owner's signal, if there was one, until the memory was back.
    handback_seconds: Annotated[float, Meta(ge=0, le=1e9)] | None = None


LeaseCommand = Grant | Start | Renew | Release | Recorded | SetDrains | SetBreaker | Hello
LeaseEvent = ExecutorStatus | LeaseStarted | LeaseEnded | LeaseReturned

_decode_any_command = json.Decoder(LeaseCommand).decode


class _Envelope(Struct):
    """The fields that can be read from a command of any version."""

    type: str
    epoch: int
    lease_id: str = ""


def decode_command(data: bytes) -> LeaseCommand | UnreadableGrant:
    """Decode a command for a node, and a grant only if all of it is understood. Raises one of `DECODE_ERRORS`."""
    envelope = json.decode(data, type=_Envelope)
    if envelope.type != "grant":
        command: LeaseCommand = _decode_any_command(data)
        return command
    try:
        return decode_stored(data, Grant, "the grant")
    except (NewerRecord, ValidationError) as error:
        detail = f"upgrade the node, which does not understand its grant: {str(error)[:300]}"
        return UnreadableGrant(envelope.epoch, envelope.lease_id, detail)
