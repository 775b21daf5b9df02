"""The message that says that a job has ended, and the record of sending it."""

from typing import Literal

from msgspec import Struct

from sublet.contracts.base import Message
from sublet.contracts.lease_usage import Usage


class JobNotice(Struct, frozen=True, kw_only=True):
    """The message to one of a job's destinations. A pending one will be tried again."""

    state: Literal["pending", "sent", "failed"] = "pending"
    tries: int = 0
    tried_at: float | None = None
    error: str | None = None


class JobEnded(Message, frozen=True, kw_only=True):
    """The body of a webhook's request. Others may read it, so it has no arguments, variables or output of the job's."""

    # The id stays the same when the request is sent again.
    id: str
    # One line, for a chat service to show. It holds nothing that could be read as markup or as a mention.
    text: str
    job_id: str
    name: str | None
    user: str
    state: str
    reason: str
    exit_code: int | None
    submitted_at: float
    ended_at: float
    attempts: int
    # Of its last attempt.
    usage: Usage | None
    # For an array: how many tasks succeeded, failed and were cancelled.
    tasks: dict[str, int] | None
