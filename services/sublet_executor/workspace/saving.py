"""One lease's saver, as the executor sees it. One that dies is replaced, and one that gets nowhere is given up."""

import asyncio
import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from sublet_executor.core.lease import Cause
from sublet_executor.saver import protocol
from sublet_executor.workspace.saver_pool import SaverHandle, SaverPool

log = logging.getLogger(__name__)

# The next attempt waits for the last save until it has made no progress for this long. A job's results wait out an
# outage of any length. A node that is stopping, and a job that is cancelled, wait for the second number.
_STALLED_SECONDS, _HURRIED_SECONDS = 120, 10
_CHECK_SECONDS = 1
_RESTART_SECONDS, _SLOWEST_RESTART_SECONDS = 0.5, 30
_MOST_DEATHS = 3
_DIED = "the node's saver process keeps dying; see the node's log"


class Saving:
    def __init__(
        self,
        pool: SaverPool,
        order: protocol.Open,
        inotify: int,
        note: Callable[[str], None],
        on_problem: Callable[[], None],
    ) -> None:
        loop = asyncio.get_running_loop()
        # Why the lease's files are not being saved.
        self.problem: str | None = None
        # Its result is why the guest cannot start.
        self.ready: asyncio.Future[Cause | None] = loop.create_future()
        # Its result is why the last files were not saved.
        self.closed: asyncio.Future[str | None] = loop.create_future()
        self._pool, self._order, self._inotify = pool, order, inotify
        self._note, self._on_problem = note, on_problem
        self._saver: SaverHandle | None = None
        self._last_order: protocol.Order | None = None
        self._deaths = 0
        self._hurried = False
        self._heard_at = self._moved_at = 0.0
        self._start()

    @property
    def places(self) -> tuple[protocol.Place, ...]:
        return self._order.places

    @property
    def copy(self) -> protocol.Place | None:
        return self._order.copy

    @property
    def is_closing(self) -> bool:
        return isinstance(self._last_order, protocol.Close)

    def send(self, order: protocol.Running | protocol.Stopping | protocol.Close) -> None:
        if order == self._last_order or self.is_closing:
            return
        self._last_order = order
        if self._saver:
            self._saver.send(order)
        if isinstance(order, protocol.Close):
            self._heard_at = self._moved_at = time.monotonic()
            self._hurried |= order.ending is None
            self._check(order)

    def hurry(self) -> None:
        self._hurried = True

    def _start(self) -> None:
        if self.closed.done():
            return
        try:
            self._saver = self._pool.take(self._on_report)
        except OSError as error:
            self._on_death(f"the node cannot start a saver process: {error.strerror}")
            return
        self._saver.open(self._order, self._inotify)
        if self._last_order:
            self._saver.send(self._last_order)

    def _on_report(self, report: protocol.Report | None) -> None:
        self._heard_at = time.monotonic()
        match report:
            case None:
                self._on_death(_DIED)
            case protocol.Located(places):
                self._order = replace(self._order, places=places)
            case protocol.Ready(recorded):
                self._order = replace(self._order, recorded=recorded)
                self._set_ready(None)
            case protocol.CannotStart(reason, detail):
                self._set_ready(Cause("failed", reason, detail, 126))
            case protocol.Recorded():
                self._order, self._deaths = replace(self._order, recorded=report), 0
                self._show(None if self.problem == _DIED else self.problem)
            case protocol.Note(text):
                self._note(text)
            case protocol.Problem(text):
                self._show(text)
            case protocol.Busy(moving=True):
                self._moved_at = self._heard_at
            case protocol.Closed(problem) if self._saver:
                self._pool.give_back(self._saver)
                self._close(problem)

    def _on_death(self, why: str) -> None:
        log.warning("a saver died", extra={"lease_id": self._order.lease_id})
        self._saver, self._deaths = None, self._deaths + 1
        if self._order.recorded is None:  # it was restoring, so the guest has not begun
            self._set_ready(Cause("failed", "refused", why))
            self._close(None)
            return
        if self._deaths >= _MOST_DEATHS:
            self._show(why)
        else:
            self._note(
                "the process that saves its files died; the last snapshot stands, and another takes over"
            )
        seconds = min(_RESTART_SECONDS * self._deaths**2, _SLOWEST_RESTART_SECONDS)
        asyncio.get_running_loop().call_later(seconds, self._start)

    def _check(self, order: protocol.Close) -> None:
        if self.closed.done():
            return
        patient = order.ending == "finished" and not self._hurried and self._deaths < _MOST_DEATHS
        seconds = _HURRIED_SECONDS if self._hurried else _STALLED_SECONDS
        if time.monotonic() - (self._heard_at if patient else self._moved_at) < seconds:
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check, order)
            return
        if self._saver:
            self._pool.kill(self._saver)
        self._close(
            order.ending and (self.problem or "the store, or the node's disk, did not answer in time")
        )

    def _show(self, problem: str | None) -> None:
        if problem != self.problem:
            if problem:
                log.warning(
                    "files are not being saved", extra={"lease_id": self._order.lease_id, "error": problem}
                )
            self._note(
                f"its files are NOT being saved: {problem}" if problem else "its files are being saved again"
            )
            self.problem = problem
            self._on_problem()

    def _set_ready(self, failure: Cause | None) -> None:
        if not self.ready.done():
            self.ready.set_result(failure)

    def _close(self, problem: str | None) -> None:
        self._saver = None
        self._set_ready(Cause("failed", "refused", "it was stopped as it was starting"))
        self.closed.set_result(problem)
