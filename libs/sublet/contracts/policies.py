"""Policies and violations: what the policy service stores, and what users ask of it on `policy.<type>`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sublet.contracts.base import Message, Text
from sublet.contracts.scheduler_api import Failure
from sublet.contracts.usage import Applied, ProgramUse

Kind = Literal["login", "guest"]
# Each is an average over the window on one host, but `gpu_hours`, which is a sum over every host.
Measure = Literal["cpu_cores", "memory_bytes", "gpus", "idle_gpus", "gpu_memory_bytes", "gpu_hours"]
Channel = Literal["mail", "webhook"]
Event = Literal["started", "ended"]


class Tier(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The first two limit a login user, and the others a user's jobs."""

    cpu_cores: float | None = None
    memory_bytes: int | None = None
    max_gpus: int | None = None
    share: float | None = None


class Policy(Struct, frozen=True, kw_only=True):
    """It has one of `above`, `query` and `base`."""

    name: str
    kind: Kind
    # Regular expressions, of which one must match the whole name.
    hosts: tuple[str, ...]
    # With none, everybody.
    users: tuple[str, ...] = ()
    above: dict[Measure, float] = {}
    query: str | None = None
    base: Tier | None = None
    watcher: bool = False
    window_seconds: float
    lookback_seconds: float
    grace_seconds: float
    duration_seconds: float
    scale: float
    tiers: tuple[Tier, ...] = ()
    exempt_users: tuple[str, ...] = ()
    exempt_groups: tuple[str, ...] = ()
    exempt_programs: tuple[str, ...] = ()
    advice: str = ""


class Notice(Struct, frozen=True, kw_only=True):
    """One message about a violation. Those that are pending are the outbox."""

    event: Event
    channel: Channel
    state: Literal["pending", "sent", "failed"] = "pending"
    tries: int = 0
    error: str | None = None


class Violation(Message, frozen=True, kw_only=True):
    id: int
    policy: str
    kind: Kind
    user: str
    # Null for use that was summed over hosts.
    host: str | None
    # Unix time, or in a replay the recording's own.
    start_s: float
    duration_s: float
    # Both count from 1. The tier is the offence, or the last that the policy has.
    offence: int
    tier: int
    # Empty under a watcher policy.
    limits: Tier
    reason: str
    programs: tuple[ProgramUse, ...] = ()
    state: Literal["active", "expired", "pardoned", "withdrawn"] = "active"
    ended_s: float | None = None
    # Who ended it early, and why.
    note: str = ""
    notices: tuple[Notice, ...] = ()

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s if self.ended_s is None else self.ended_s


class PolicySet(Message, frozen=True):
    policies: tuple[Policy, ...] = ()
    applied_at: float | None = None
    applied_by: str | None = None


class Tally(Message, frozen=True):
    """A user's GPU-seconds under a budget, as pieces of start, end and amount."""

    policy: str
    user: str
    pieces: tuple[tuple[float, float, float], ...]


class Leader(Message, frozen=True):
    """Who writes the records. Empty once it has stepped down."""

    name: str


Record = PolicySet | Violation | Tally


class ApplyPolicies(Message, frozen=True):
    """For admins. A policy file's content, which replaces every policy. Replies with `Policies`."""

    document: dict[str, Any]


class ListPolicies(Message, frozen=True):
    """Replies with `Policies`."""


class ListViolations(Message, frozen=True):
    """Replies with `Violations`, newest first. With no user: the caller's, or for an admin everybody's."""

    user: Text | None = None
    only_active: bool = False
    before: int | None = None


class Pardon(Message, frozen=True):
    """For admins. Ends one violation, or all of a user's. Replies with `Violations`."""

    id: int | None = None
    user: Text | None = None
    reason: Annotated[str, Meta(max_length=200)] = ""


class ExplainLimits(Message, frozen=True):
    """Replies with `Standing`. With no user, the caller's."""

    user: Text | None = None


class PolicyStatus(Struct, frozen=True, kw_only=True):
    policy: Policy
    # How many hosts that it covers have a warden that reports.
    hosts_reporting: int
    # Why it cannot be judged just now.
    problem: str | None


class Policies(Message, frozen=True):
    policies: tuple[PolicyStatus, ...]
    applied_at: float | None
    applied_by: str | None


class Violations(Message, frozen=True):
    violations: tuple[Violation, ...]
    more: bool = False


class Held(Struct, frozen=True, kw_only=True):
    """The limits on a user in one place, combined."""

    # Null for the limits on their jobs.
    host: str | None
    limits: Tier
    policies: tuple[str, ...]
    # When the first of them ends. Null if all are base policies.
    until: float | None
    # What the host's warden last said it had set, and why that is not as asked.
    applied: Applied | None = None
    obstacle: str | None = None


class Finding(Struct, frozen=True, kw_only=True):
    policy: str
    host: str | None
    reason: str


class Standing(Message, frozen=True):
    user: str
    limits: tuple[Held, ...]
    # What each policy makes of the user.
    findings: tuple[Finding, ...]


class Announcement(Message, frozen=True):
    """The body of a webhook's request."""

    # The same each time that it is sent again.
    id: str
    event: Event
    text: str
    advice: str
    violation: Violation
    chart_png: bytes | None


PolicyRequest = ApplyPolicies | ListPolicies | ListViolations | Pardon | ExplainLimits
PolicyReply = Failure | Policies | Violations | Standing
