"""Asking a sensor on this machine, with no broker. Only the node's own user and root may."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import msgspec

from sublet.client.connection import PathLike, encoded
from sublet.contracts.health import Pulse
from sublet.contracts.health_api import NodeHealth, PulseProgress, RequestPulse, SensorReply, SensorRequest
from sublet.contracts.owner_api import Denied
from sublet.errors import SubletError, Unreachable
from sublet.host import paths, unix_sockets

Reply = TypeVar("Reply", NodeHealth, PulseProgress)

_ANSWER_SECONDS = 6.0
_ASK_AGAIN_SECONDS = 0.1


def node_here(state: PathLike | None = None) -> str:
    """The folder of the node on this machine. Raises `Unreachable` if none is running."""
    folders = paths.node_dirs(state)
    for folder in folders:
        try:
            unix_sockets.connect(folder, paths.HEALTH_SOCKET, _ANSWER_SECONDS).close()
        except PermissionError:
            return folder
        except OSError:
            continue
        return folder
    raise Unreachable(f"no Sublet node is running at {' or '.join(folders)}; name a node of the fleet")


def ask(node_dir: str, request: SensorRequest, expected: type[Reply]) -> Reply:
    """Blocks for a few seconds at most. Raises `Unreachable` if no sensor answers."""
    try:
        answer = unix_sockets.ask(node_dir, paths.HEALTH_SOCKET, encoded(request), _ANSWER_SECONDS)
        reply = msgspec.json.decode(answer, type=SensorReply)
    except PermissionError:
        raise Unreachable(f"only root and the node's own user may ask the node at {node_dir}") from None
    except (OSError, msgspec.DecodeError):
        raise Unreachable(f"no Sublet node answers at {node_dir}") from None
    if isinstance(reply, expected):
        return reply
    raise SubletError(reply.error if isinstance(reply, Denied) else "the node's answer is of another kind")


async def pulse(
    send: Callable[[RequestPulse], Awaitable[PulseProgress]],
    gpus: Iterable[int] = (),
    runs: int | None = None,
) -> Pulse:
    """Have a node pulse its GPUs, and wait. Those that are in use come back as `could_not_run`."""
    request = RequestPulse(os.urandom(8).hex(), tuple(gpus), runs)
    while (done := (await send(request)).pulse) is None:
        await asyncio.sleep(_ASK_AGAIN_SECONDS)
    return done


async def pulse_here(node_dir: str, gpus: Iterable[int] = (), runs: int | None = None) -> Pulse:
    return await pulse(lambda request: asyncio.to_thread(ask, node_dir, request, PulseProgress), gpus, runs)
