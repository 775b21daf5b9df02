"""What an `Executor` and the relays of its workers' nodes agree on. Their versions of Sublet may differ.

A relay passes each request of a worker's to the `Executor`, and the reply back, and reads neither. An empty request
is the relay's own ping. An empty reply says that the worker is not wanted.
"""

from typing import Annotated

from msgspec import Meta, Struct

# A job that has this variable gets a relay. Its guest does not get the variable.
TICKET_VARIABLE = "SUBLET_RELAY_TICKET"


class Ticket(Struct, frozen=True, kw_only=True):
    """What a relay needs to reach an `Executor`. The brokers and the account's name are the node's to choose."""

    # That of the user's account for tasks.
    password: str
    subject: Annotated[str, Meta(pattern=r"^tasks\.[0-9a-f]{1,64}\Z")]
    key: Annotated[bytes, Meta(min_length=32, max_length=32)]


class Relayed(Struct, frozen=True, array_like=True):
    job_id: str
    attempt: int
    data: bytes
