"""What a warden reports on `usage.<host>`, and what the `limits` bucket asks of wardens and of the scheduler."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sublet.contracts.base import Text, UnixTime, Versioned

LIMITS_BUCKET = "limits"
# The scheduler's key in that bucket. A host's key is `host.<name>`.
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

    # `login` is an account's slice, and `user` is the account's name. `guest` is all of a Sublet user's guests.
    kind: Literal["login", "guest"]
    user: Text
    uid: int | None = None
    groups: Annotated[tuple[Text, ...], Meta(max_length=256)] = ()
    cpu_cores: _Amount | None
    # Without page cache.
    memory_bytes: _Amount | None
    # The programs that use the most CPU and the most memory.
    programs: Annotated[tuple[ProgramUse, ...], Meta(max_length=32)] = ()
    # GPUs that guests have leased or a login user has a process on, how many of them are idle, and their memory.
    gpus: _Amount = 0
    idle_gpus: _Amount | None = 0
    gpu_memory_bytes: _Amount | None = 0


class Limit(Struct, frozen=True, kw_only=True):
    """A limit on login users' slices. Where several apply, the lowest value of each resource counts."""

    # Null means every login user except `but_users`. Members of `but_groups` are never limited.
    user: str | None
    cpu_cores: float | None = None
    memory_bytes: int | None = None
    # The end, on the same clock as `written_at`. With null the limit lasts for as long as it is listed.
    until: UnixTime | None = None
    policy: str
    # The policy names this host and this user, so the limit applies even while the user works on a GPU.
    named: bool = False
    but_users: tuple[str, ...] = ()
    but_groups: tuple[str, ...] = ()


class Applied(Struct, frozen=True, kw_only=True):
    """The limits that a warden has actually set on one user."""

    user: Text
    # The values now set. Memory may be above what was asked for, while the user has more than that in use.
    cpu_cores: _Amount | None = None
    memory_bytes: _Amount | None = None
    # Why the limits differ from what was asked for, if they do.
    obstacle: Text | None = None


class HostUsage(Versioned, frozen=True, kw_only=True):
    """A warden's report for one interval. Users with nothing running are left out."""

    interval_seconds: Annotated[float, Meta(gt=0, le=86400)]
    users: Annotated[tuple[UserUse, ...], Meta(max_length=4096)]
    # Whether this warden applies limits, or only reports.
    enforcing: bool = False
    applied: Annotated[tuple[Applied, ...], Meta(max_length=4096)] = ()


class HostLimits(Versioned, frozen=True):
    """The limits that a host should have. The policy service is their only writer."""

    written_at: UnixTime
    limits: tuple[Limit, ...] = ()


class GpuPenalty(Struct, frozen=True, kw_only=True):
    """A restriction on a user's new jobs. Where several apply, the lowest cap and the lowest share count."""

    # Null means every user except `but_users`.
    user: str | None
    but_users: tuple[str, ...] = ()
    max_gpus: int | None = None
    # What the user's weight in the fair share is multiplied by.
    share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    until: UnixTime | None = None
    policy: str


class GpuLimits(Versioned, frozen=True):
    penalties: tuple[GpuPenalty, ...] = ()
