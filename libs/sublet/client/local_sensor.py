"""Requests to a sensor on this machine, with no broker. Only the node's own user and root may send them."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable

from sublet.contracts.health import Pulse
from sublet.contracts.health_api import PulseProgress, RequestPulse
from sublet.contracts.rpc import Reply, Request, encode_request, unwrap
from sublet.errors import Unreachable
from sublet.host import paths, unix_sockets

_ANSWER_SECONDS = 6.0
_ASK_AGAIN_SECONDS = 0.1


def node_here(state: str | os.PathLike[str] | None = None) -> str:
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


def ask(node_dir: str, request: Request[Reply]) -> Reply:
    """Send a request, and block for a few seconds at most. Raises `Unreachable` if no sensor answers."""
    try:
        answer = unix_sockets.ask(node_dir, paths.HEALTH_SOCKET, encode_request(request), _ANSWER_SECONDS)
    except PermissionError:
        raise Unreachable(f"only root and the node's own user may ask the node at {node_dir}") from None
    except OSError:
        answer = b""
    if not answer:
        raise Unreachable(f"no Sublet node answers at {node_dir}")
    return unwrap(request.read_reply(answer))


async def pulse(
    send: Callable[[RequestPulse], Awaitable[PulseProgress]], gpus: Iterable[int], runs: int | None
) -> Pulse:
    """Have a node pulse its GPUs, and wait. Those that are in use come back as `could_not_run`."""
    request = RequestPulse(os.urandom(8).hex(), tuple(gpus), runs)
    while (done := (await send(request)).pulse) is None:
        await asyncio.sleep(_ASK_AGAIN_SECONDS)
    return done


async def pulse_here(node_dir: str, gpus: Iterable[int] = (), runs: int | None = None) -> Pulse:
    return await pulse(lambda request: asyncio.to_thread(ask, node_dir, request), gpus, runs)
