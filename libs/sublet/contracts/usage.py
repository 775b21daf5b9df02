"""What a warden reports on `usage.<host>`, and what the `limits` bucket asks of wardens and of the scheduler."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sublet.contracts.base import Text, UnixTime, Versioned

LIMITS_BUCKET = "limits"
# The scheduler's key in it. A host's is `host.<name>`.
GPU_LIMITS_KEY = "gpus"

_Amount = Annotated[float, Meta(ge=0, le=1e18)]


class ProgramUse(Struct, frozen=True, kw_only=True):
    """All of a user's processes that run one executable."""

    # The executable's real path, never the name that a process gives itself. Null where it cannot be read.
    path: Text | None
    name: Text
    processes: int = 1
    cpu_cores: _Amount
    memory_bytes: _Amount


class UserUse(Struct, frozen=True, kw_only=True):
    """One user on one host, averaged over the report's interval. A value that could not be read is null."""

    # A login user's slice, by the account's name; or all of a Sublet user's guests.
    kind: Literal["login", "guest"]
    user: Text
    uid: int | None = None
    groups: Annotated[tuple[Text, ...], Meta(max_length=256)] = ()
    cpu_cores: _Amount | None
    # Without page cache.
    memory_bytes: _Amount | None
    # The busiest and the largest.
    programs: Annotated[tuple[ProgramUse, ...], Meta(max_length=32)] = ()
    # GPUs that it has leased, or for a login user has a process on; those of them that do no work; and their memory.
    gpus: _Amount = 0
    idle_gpus: _Amount | None = 0
    gpu_memory_bytes: _Amount | None = 0


class Limit(Struct, frozen=True, kw_only=True):
    """For a login user's slice. Several combine as the least of each property."""

    # Null is every login user but those in `but_users`. Nobody in `but_groups` is limited.
    user: str | None
    cpu_cores: float | None = None
    memory_bytes: int | None = None
    # By the writer's clock, as `written_at` is. Null lasts for as long as it is asked for.
    until: UnixTime | None = None
    policy: str
    # The policy names this host and this user, so the limit holds even over work on a GPU.
    named: bool = False
    but_users: tuple[str, ...] = ()
    but_groups: tuple[str, ...] = ()


class Applied(Struct, frozen=True, kw_only=True):
    """What a warden has made of the limits on one user."""

    user: Text
    # As set now. Memory may be above what was asked for, while the user has more than that in use.
    cpu_cores: _Amount | None = None
    memory_bytes: _Amount | None = None
    # Why it is not as asked, if it is not.
    obstacle: Text | None = None


class HostUsage(Versioned, frozen=True, kw_only=True):
    """Users with nothing running are left out."""

    interval_seconds: Annotated[float, Meta(gt=0, le=86400)]
    users: Annotated[tuple[UserUse, ...], Meta(max_length=4096)]
    # Whether this warden applies limits, or only reports.
    enforcing: bool = False
    applied: Annotated[tuple[Applied, ...], Meta(max_length=4096)] = ()


class HostLimits(Versioned, frozen=True):
    """A host's desired state. The policy service is its only writer."""

    written_at: UnixTime
    limits: tuple[Limit, ...] = ()


class GpuPenalty(Struct, frozen=True, kw_only=True):
    """Of several, the lowest cap and the lowest share count. Jobs that already run are left alone."""

    # Null is every user but those in `but_users`.
    user: str | None
    but_users: tuple[str, ...] = ()
    max_gpus: int | None = None
    # What the user's weight in the fair share is multiplied by.
    share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    until: UnixTime | None = None
    policy: str


class GpuLimits(Versioned, frozen=True):
    penalties: tuple[GpuPenalty, ...] = ()
