"""What a client asks of this machine rather than of the cluster: its services, and its claims."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sublet.contracts.base import DECODE_ERRORS
from sublet.contracts.owner_api import Claim, Claims, Denied, OwnerReply, OwnerRequest
from sublet.contracts.rpc import encode_request
from sublet.contracts.scheduler_api import Status
from sublet.errors import SubletError, Unreachable
from sublet.host import processes, state_folder, unix_sockets
from sublet.owner import nodes

_ANSWER_SECONDS = 1.5


def status(state: Path) -> Status:
    """A personal cluster's services, read from the supervisor's own list so that this works while the broker is down."""
    listed = state_folder.services(state)
    return Status(
        tuple(replace(it, running=it.running and processes.exists(it.pid or 0)) for it in listed.services)
    )


def ask_nodes(request: OwnerRequest, state: str | os.PathLike[str] | None) -> list[Claim]:
    found, replies = nodes.find(state), []
    for _, sock in found.dial(_ANSWER_SECONDS):
        with suppress(OSError, *DECODE_ERRORS):
            line = unix_sockets.ask_on(sock, encode_request(request))
            try:
                replies.append(msgspec.json.decode(line, type=OwnerReply))
            except msgspec.ValidationError:
                replies.append(Denied("the node runs a newer version of Sublet; upgrade this client"))
    if not replies:
        raise Unreachable(f"no Sublet node answers at {found}; claims are kept on the node itself")
    answers = [reply for reply in replies if isinstance(reply, Claims)]
    if not answers:
        raise SubletError("; ".join(reply.error for reply in replies if isinstance(reply, Denied)))
    # One claim can be on several nodes.
    return list({claim.id: claim for answer in answers for claim in answer.claims}.values())
