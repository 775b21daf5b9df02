"""The one message that the executor sends to a relay."""

from msgspec import Struct

from sublet.contracts.credentials import Credentials
from sublet.contracts.relay import Ticket


class Order(Struct, frozen=True, kw_only=True):
    # The node's brokers, with the login of the user's account for tasks.
    credentials: Credentials
    ticket: Ticket
    job_id: str
    attempt: int
    ranks: int
    # Where to listen. Only the node can write to the folder.
    path: str = ""
    # The guest's UID and GID, unless they are the node's.
    account: tuple[int, int] | None = None
