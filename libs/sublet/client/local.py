"""What a client asks of this machine rather than of the cluster: its services, and its claims."""

import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sublet import paths, procs, sockets
from sublet.client.line import encoded
from sublet.contracts.api import Status
from sublet.contracts.node import Claim, Claims, Denied, OwnerReply, OwnerRequest
from sublet.errors import SubletError, Unreachable
from sublet.owner.lockfile import is_locked

_ANSWER_SECONDS = 1.5


def supervisor_running(state: Path) -> bool:
    try:
        with open(state / paths.SUPERVISOR_LOCK, "rb") as lock:
            return is_locked(lock.fileno())
    except OSError:
        return False


def status(state: Path) -> Status:
    """From the supervisor's own list, so that it works while the broker is down."""
    if not supervisor_running(state):
        raise Unreachable(f"no cluster is running in {state}; start one with: sublet up --simulate 4")
    try:
        listed = msgspec.json.decode((state / paths.SERVICES_FILE).read_bytes(), type=Status)
    except FileNotFoundError:
        raise Unreachable(f"the cluster in {state} is still starting; try again in a moment") from None
    return Status(
        tuple(replace(it, running=it.running and procs.exists(it.pid or 0)) for it in listed.services)
    )


def ask_nodes(request: OwnerRequest, state: str | os.PathLike[str] | None) -> list[Claim]:
    folders = paths.node_dirs(state)
    replies = []
    for folder in folders:
        try:
            answer = sockets.ask(folder, paths.OWNER_SOCKET, encoded(request), _ANSWER_SECONDS)
            replies.append(msgspec.json.decode(answer, type=OwnerReply))
        except (OSError, msgspec.DecodeError):
            continue
    if not replies:
        raise Unreachable(
            f"no Sublet node answers at {' or '.join(folders)}; claims are kept on the node itself"
        )
    answers = [reply for reply in replies if isinstance(reply, Claims)]
    if not answers:
        raise SubletError("; ".join(reply.error for reply in replies if isinstance(reply, Denied)))
    return [claim for answer in answers for claim in answer.claims]
