"""Helpers for asyncio: the clock, waiting, threads and racing tasks."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from sublet.contracts.base import Now

_T = TypeVar("_T")
_CANCEL_AGAIN_SECONDS = 3


def now() -> Now:
    return Now(time.monotonic(), time.time())


async def pause(wake: asyncio.Event, seconds: float) -> None:
    """Sleep for `seconds`, or until `wake` is set. Clears `wake`."""
    timer = asyncio.get_running_loop().call_later(seconds, wake.set)
    try:
        await wake.wait()
    finally:
        timer.cancel()
    wake.clear()


def in_thread(work: Callable[[], _T]) -> asyncio.Future[_T]:
    """Run `work` in a thread of its own, so that if it hangs it holds up neither other calls nor the exit."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


async def first_of(*work: Coroutine[Any, Any, object]) -> None:
    """Run these together until one returns or raises, then cancel the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    for task in tasks:  # only the first error is raised, and the others are not worth a warning
        task.add_done_callback(lambda it: it.cancelled() or it.exception())
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        # Before Python 3.12, `wait_for` swallows a cancellation that comes together with its result.
        while left := [task for task in tasks if task.cancel()]:
            await asyncio.wait(left, timeout=_CANCEL_AGAIN_SECONDS)
    for task in done:
        task.result()


async def all_of(*work: Coroutine[Any, Any, _T]) -> list[_T]:
    """Run these together, and return their results. The first error is raised once the others are cancelled."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in work]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
