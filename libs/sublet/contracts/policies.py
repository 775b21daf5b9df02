"""Policies and violations: what the policy service stores, and what users ask of it on `policy.<type>`."""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from sublet.contracts.base import Message, Text
from sublet.contracts.rpc import Reply, Request
from sublet.contracts.usage import Applied, ProgramUse

Kind = Literal["login", "guest"]
# Each is an average over the window on one host, but `gpu_hours`, which is a sum over every host.
Measure = Literal["cpu_cores", "memory_bytes", "gpus", "idle_gpus", "gpu_memory_bytes", "gpu_hours"]
Channel = Literal["mail", "webhook"]
Event = Literal["started", "ended"]


class Tier(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A set of limits. The first two apply to a login user, and the others to a user's jobs."""

    cpu_cores: float | None = None
    memory_bytes: int | None = None
    max_gpus: int | None = None
    share: float | None = None


class Policy(Struct, frozen=True, kw_only=True):
    """A rule on use. It has one of `above`, `query` and `base`."""

    name: str
    kind: Kind
    # Regular expressions, of which one must match the whole name.
    hosts: tuple[str, ...]
    # If this is empty, the policy covers everybody.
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
    """One message about a violation. A pending one has yet to be sent."""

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
    """The service that writes the records. The name is empty once it has stepped down."""

    name: str


Record = PolicySet | Violation | Tally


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

    # The id stays the same when the request is sent again.
    id: str
    event: Event
    text: str
    advice: str
    violation: Violation
    chart_png: bytes | None


class PolicyRequest(Request[Reply], frozen=True):
    """The base of the requests that a client sends to the policy service, and not to the scheduler."""


class ApplyPolicies(PolicyRequest[Policies], frozen=True):
    """Replace every policy with those in a policy file's content. For admins."""

    document: dict[str, Any]


class ListPolicies(PolicyRequest[Policies], frozen=True): ...


class ListViolations(PolicyRequest[Violations], frozen=True):
    """List violations, newest first. With no user: the caller's, or for an admin everybody's."""

    user: Text | None = None
    only_active: bool = False
    before: int | None = None

    def next_page(self, page: Violations) -> Self | None:
        return replace(self, before=page.violations[-1].id) if page.more else None


class Pardon(PolicyRequest[Violations], frozen=True):
    """End one violation, or all of a user's. For admins."""

    id: int | None = None
    user: Text | None = None
    reason: Annotated[str, Meta(max_length=200)] = ""


class ExplainLimits(PolicyRequest[Standing], frozen=True):
    """Say which limits hold on a user. With no user, on the caller."""

    user: Text | None = None
