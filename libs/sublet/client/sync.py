"""The client with blocking calls. It has a thread of its own, so it also works inside a notebook."""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from functools import update_wrapper
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from sublet.client.aio import AsyncClient
from sublet.client.connection import PathLike
from sublet.contracts.credentials import Credentials
from sublet.errors import SubletError

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _blocking(
    method: Callable[Concatenate[AsyncClient, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate["Client", _P], _T]:
    def call(self: "Client", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return self._run(method(self._client, *args, **kwargs))

    update_wrapper(call, method)
    return call


def _iterating(
    method: Callable[Concatenate[AsyncClient, _P], AsyncGenerator[_T, None]],
) -> Callable[Concatenate["Client", _P], Iterator[_T]]:
    def call(self: "Client", /, *args: _P.args, **kwargs: _P.kwargs) -> Iterator[_T]:
        items = method(self._client, *args, **kwargs)

        async def step() -> list[_T]:
            async for item in items:
                return [item]
            return []

        # If the caller stops early, the event loop closes the generator when it is collected.
        while taken := self._run(step()):
            yield taken[0]

    update_wrapper(call, method)
    return call


def _serve(client: AsyncClient, loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    async def until_stopped() -> None:
        await stop.wait()
        # Interrupted calls may be cleaning up, as `run` does when it cancels its job.
        if interrupted := [task for task in asyncio.all_tasks() if task.cancelling()]:
            await asyncio.wait(interrupted, timeout=2)
        await client.close()

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(until_stopped())


def _stop(loop: asyncio.AbstractEventLoop, stop: asyncio.Event, thread: threading.Thread) -> None:
    if thread.is_alive():
        loop.call_soon_threadsafe(stop.set)
        if thread is not threading.current_thread():
            thread.join()


class Client:
    """`AsyncClient`, with blocking calls. Threads may share one."""

    def __init__(
        self,
        url: str | None = None,
        *,
        state: PathLike | None = None,
        credentials: PathLike | Credentials | None = None,
    ) -> None:
        self._client = AsyncClient(url, state=state, credentials=credentials)
        self._loop = asyncio.new_event_loop()
        stop = asyncio.Event()
        self._thread = threading.Thread(target=_serve, args=(self._client, self._loop, stop), daemon=True)
        self._thread.start()
        self._finalize = weakref.finalize(self, _stop, self._loop, stop, self._thread)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalize()

    def _run(self, work: Coroutine[Any, Any, _T]) -> _T:
        if not self._thread.is_alive():
            work.close()
            raise SubletError("this client was closed, or made before a fork; make a new one")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    ask = _blocking(AsyncClient.ask)
    submit = _blocking(AsyncClient.submit)
    send = _blocking(AsyncClient.send)
    bring_back = _blocking(AsyncClient.bring_back)
    retry = _blocking(AsyncClient.retry)
    get = _blocking(AsyncClient.get)
    discard = _blocking(AsyncClient.discard)
    run = _blocking(AsyncClient.run)
    job = _blocking(AsyncClient.job)
    jobs = _blocking(AsyncClient.jobs)
    wait = _blocking(AsyncClient.wait)
    watch = _iterating(AsyncClient.watch)
    logs = _iterating(AsyncClient.logs)
    cancel = _blocking(AsyncClient.cancel)
    hold = _blocking(AsyncClient.hold)
    release = _blocking(AsyncClient.release)
    update = _blocking(AsyncClient.update)
    why = _blocking(AsyncClient.why)
    gpus = _blocking(AsyncClient.gpus)
    status = _blocking(AsyncClient.status)
    claims = _blocking(AsyncClient.claims)
    unclaim = _blocking(AsyncClient.unclaim)
    drain = _blocking(AsyncClient.drain)
    undrain = _blocking(AsyncClient.undrain)
    health = _blocking(AsyncClient.health)
    pulse = _blocking(AsyncClient.pulse)
    quarantine = _blocking(AsyncClient.quarantine)
    clear_quarantine = _blocking(AsyncClient.clear_quarantine)
    needless_evictions = _blocking(AsyncClient.needless_evictions)
    transitions = _blocking(AsyncClient.transitions)
    transitions_after = _blocking(AsyncClient.transitions_after)
    uses = _blocking(AsyncClient.uses)
    caller = _blocking(AsyncClient.caller)
    report = _blocking(AsyncClient.report)
    pulses = _blocking(AsyncClient.pulses)
    apply_policies = _blocking(AsyncClient.apply_policies)
    policies = _blocking(AsyncClient.policies)
    violations = _blocking(AsyncClient.violations)
    pardon = _blocking(AsyncClient.pardon)
    standing = _blocking(AsyncClient.standing)
    training_resumed = _blocking(AsyncClient.training_resumed)
    enqueue = _blocking(AsyncClient.enqueue)
    fleet_status = _blocking(AsyncClient.fleet_status)
