"""The start-up and shutdown that all services' processes share.

A supervisor starts one with its `StartupMessage` as JSON on standard input. It answers with one line on
standard output, `{"metrics_url": ...}` when it is ready or `{"error": ...}`, and logs to standard error.
"""

from __future__ import annotations

import asyncio
import errno
import gc
import json
import logging
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from sublet import __version__
from sublet.config.schema import Config
from sublet.contracts.credentials import Credentials
from sublet.errors import SubletError
from sublet.host.event_loop import first_of
from sublet.telemetry import logs
from sublet.telemetry.tracing import Tracer

log = logging.getLogger(__name__)

# The exit code for a problem that a restart would not mend (EX_CONFIG).
EXIT_FOR_GOOD = 78
# These errors are no bug of Sublet's, and a restart may get past them.
_HOST_FAULTS = (errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT, errno.EIO)


class StartupMessage(Struct, frozen=True, kw_only=True):
    """What a supervisor tells a service as it starts. It holds secrets, so it goes by pipe and not in the environment."""

    # From `Config.for_services`.
    config: Config
    credentials: Credentials | None
    supervisor_id: str
    # Under `sublet up`, where the node's user is also the only submitter.
    personal: bool = False
    # A personal node's CUDA hold covers only its own user, unless this is set and it runs as root.
    holds_all_users: bool = False
    # Files that a guest must not read.
    secret_files: tuple[str, ...] = ()

    def with_port(self, service: str, port: int) -> StartupMessage:
        """A copy that has this service listen on another port."""
        config = self.config
        if name := {"api": "node", "gateway": "gateway"}.get(service):
            section = getattr(config, name)
            section = replace(section, listen=f"{section.listen.rpartition(':')[0]}:{port}")
        else:
            name, section = "ports", replace(config.ports, **{service: port})
        return replace(self, config=replace(config, **{name: section}))


class Context(StartupMessage, frozen=True):
    """What a service is given to work with."""

    tracer: Tracer
    # Set on SIGTERM.
    stopping: asyncio.Event
    # Tells the supervisor that the service is ready, with any further facts as keywords.
    ready: Callable[..., None]


def _tell_supervisor(**facts: str) -> None:
    print(json.dumps(facts), flush=True)


def ask_for_time(why: str) -> None:
    """While stopping, have the supervisor wait as long again before it sends SIGKILL."""
    with suppress(OSError):  # the supervisor may have been killed
        _tell_supervisor(busy=why)


async def _crash_on_callback_error() -> None:
    """Raise the first error of any callback. State is suspect after such a bug, and a restart is safe."""
    crashed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def handle(_: object, details: dict[str, Any]) -> None:
        error = details.get("exception")
        if error and "future" not in details and "protocol" not in details and not crashed.done():
            crashed.set_exception(error)
        else:
            log.warning(details["message"], exc_info=error)

    asyncio.get_running_loop().set_exception_handler(handle)
    await crashed


def run(name: str, serve: Callable[[Context], Coroutine[Any, Any, None]]) -> None:
    # A supervisor, which imports this module too, does without these.
    import uvloop

    from sublet.telemetry import metrics

    startup = msgspec.json.decode(sys.stdin.buffer.read(), type=StartupMessage)
    config = startup.config
    logs.start(name, config.log_level, config.log_format)
    # Threads write logs and answer scrapes. None may hold the interpreter for the default 5 ms.
    sys.setswitchinterval(0.001)
    # Services make almost no reference cycles, and a full collection over a large queue stalls everything.
    gc.freeze()
    gc.set_threshold(10_000, 20, 100)

    async def main() -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        port = getattr(config.ports, name, None)  # an HTTP service has its metrics among its routes
        facts = (
            {} if port is None else {"metrics_url": metrics.serve(config.metrics_host, port, config.token())}
        )
        ready = partial(_tell_supervisor, version=__version__, **facts)
        context = Context(Tracer(name), stopping, ready, **asdict(startup))
        await first_of(_crash_on_callback_error(), serve(context))

    try:
        uvloop.run(main())
    except SubletError as error:
        log.error("cannot run", extra={"error": str(error)})
        _tell_supervisor(error=str(error))
        sys.exit(EXIT_FOR_GOOD)
    except Exception as error:
        # Without descriptors, the loop also fails to run and to close, and those errors hide the first.
        while isinstance(error, RuntimeError) and isinstance(error.__context__, RuntimeError | OSError):
            error = error.__context__
        if isinstance(error, OSError) and error.errno in _HOST_FAULTS:
            log.error("cannot go on", extra={"error": str(error)})
            _tell_supervisor(error=f"the {name} cannot go on: {error}")
        else:
            log.exception("crashed")
        sys.exit(1)
