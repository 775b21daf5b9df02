"""The flags that pick jobs by name, state, user, node and time."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from sublet.client.job_selection import StateFilters
from sublet.contracts.jobs import JobState


@Parameter(name="*")
@dataclass(kw_only=True)
class FilterFlags:
    name: str | None = None
    "Only jobs that were given this name. A * in it stands for any text."
    state: list[JobState] | None = None
    "Only jobs in this state. May be repeated."
    user: str | None = None
    "Only this user's jobs. Another user's are for admins."
    node: str | None = None
    "Only jobs and tasks that run on this node, or ended there."
    since: Annotated[str | None, Parameter(metavar="WHEN")] = None
    "Only jobs submitted since then: so long ago, like 2h, or a local time, like 2026-01-31 or '2026-01-31 18:00'."
    before: Annotated[str | None, Parameter(metavar="WHEN")] = None
    "Only jobs submitted before then."

    @property
    def given(self) -> StateFilters:
        return StateFilters(
            name=self.name,
            states=self.state,
            user=self.user,
            node=self.node,
            since=self.since,
            before=self.before,
        )
