"""`Executor.map`, for input of any length. The standard one reads an endless input until memory runs out."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Executor, Future
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from sublet.errors import SubletError
from sublet.futures import pickling
from sublet.futures.script_globals import pickling_globals_once
from sublet_worker.calls import call_with_pickled

_T = TypeVar("_T")
_Submit = Callable[..., Future[Any]]

MAX_KNOWN_LENGTH = 10_000_000
# Limits on input with no length, such as a generator. Bytes are counted over the pickled items.
MAX_ITEMS = 1_000_000
MAX_BYTES = 2**30
# This many tasks start while a slow generator is still being read. The rest wait until it has ended.
_STARTED_EARLY = 1000
_ADVICE = "give map a buffersize, like buffersize=1000, to read it only as results are taken"


class WithMap(Executor):
    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[_T]:
        """Submit a task for each item, and return their results in order. `chunksize` has no effect.

        With `buffersize`, the input may be endless: only so many tasks are ahead of the results taken.
        Without it, input that seems endless raises `SubletError`.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be 1 or more")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be 1 or more, or None to submit every task at once")
        deadline = None if timeout is None else time.monotonic() + timeout
        rows = zip(*iterables, strict=False)
        # With `buffersize`, the script goes on between the submissions, and may change its globals.
        submit = self.submit if buffersize else pickling_globals_once(self.submit)
        if buffersize is None and not _has_usable_length(iterables):
            return _results(_submit_if_it_ends(submit, fn, rows), iter(()), deadline)
        submissions = (submit(fn, *row) for row in rows)
        return _results(deque(islice(submissions, buffersize)), submissions, deadline)


def _has_usable_length(iterables: Sequence[Iterable[Any]]) -> bool:
    for iterable in iterables:
        # A range can be too long for `len`, and a class can have the method but no length.
        with suppress(OverflowError, TypeError):
            if isinstance(iterable, Sized) and len(iterable) <= MAX_KNOWN_LENGTH:
                return True
    return False


def _submit_if_it_ends(
    submit: _Submit, fn: Callable[..., _T], rows: Iterator[tuple[Any, ...]]
) -> deque[Future[_T]]:
    """Submit input of unknown length. Items are pickled as they are read, since a generator may reuse them."""
    futures: deque[Future[_T]] = deque()
    waiting: deque[bytes | Exception] = deque()
    size = 0
    try:
        for count, row in enumerate(rows, 1):
            packed: bytes | Exception
            try:
                size += len(packed := pickling.pack(row).data)
            except Exception as error:
                packed = error.with_traceback(None)
            if count > MAX_ITEMS or size > MAX_BYTES:
                limit = f"{MAX_ITEMS:,} items" if count > MAX_ITEMS else "1 GiB"
                raise SubletError(f"map's input has over {limit}, and may be endless; {_ADVICE}")
            if count <= _STARTED_EARLY:
                futures.append(_submit_packed(submit, fn, packed))
            else:
                waiting.append(packed)
        while waiting:
            futures.append(_submit_packed(submit, fn, waiting.popleft()))
    except BaseException:
        waiting.clear()
        _cancel(futures)
        raise
    return futures


def _submit_packed(submit: _Submit, fn: Callable[..., _T], packed: bytes | Exception) -> Future[_T]:
    if isinstance(packed, bytes):
        return submit(call_with_pickled, fn, packed)
    failed: Future[_T] = Future()
    failed.set_exception(packed)
    return failed


def _results(futures: deque[Future[_T]], more: Iterator[Future[_T]], deadline: float | None) -> Iterator[_T]:
    """Yield the results in order. Each time, submit one further task from `more`, if it has any."""
    try:
        while futures:
            futures[0].exception(None if deadline is None else deadline - time.monotonic())
            futures.extend(islice(more, 1))
            yield futures.popleft().result()
    finally:
        _cancel(futures)


def _cancel(futures: deque[Future[_T]]) -> None:
    """Cancel the last future first, so that no task starts in the place of one that was just cancelled."""
    while futures:
        futures.pop().cancel()
