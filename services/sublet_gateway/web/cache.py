"""Answers that browsers share, so that the scheduler's load does not grow with their number."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")

# An answer that was slow to get is kept for longer, so that no query takes over a fifth of the time.
_REST_FACTOR = 4
_LONGEST_SECONDS = 60.0


class Cache(Generic[_T]):
    """A cache in which overlapping callers share one fetch, and its failure. An answer is dropped when it goes stale."""

    def __init__(self, fresh_seconds: float) -> None:
        self.fresh_seconds = fresh_seconds
        self._answers: dict[Hashable, asyncio.Task[_T]] = {}

    async def get(self, key: Hashable, fetch: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        if key not in self._answers:
            loop = asyncio.get_running_loop()
            began = loop.time()

            def expire(task: asyncio.Task[_T]) -> None:
                failed = task.cancelled() or task.exception()
                rest = 0 if failed else min((loop.time() - began) * _REST_FACTOR, _LONGEST_SECONDS)
                loop.call_later(max(self.fresh_seconds, rest), self._answers.pop, key)

            self._answers[key] = loop.create_task(fetch())
            self._answers[key].add_done_callback(expire)
        return await asyncio.shield(self._answers[key])
