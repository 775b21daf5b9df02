"""A future that can be cancelled while it runs."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


class TaskFuture(Future[_T]):
    """A task's future. It tells `Future` that it is pending while it runs, since only those can be cancelled."""

    def __init__(self, cancel_task: Callable[[], None]) -> None:
        super().__init__()
        self.on_a_worker = False
        self._cancel_task = cancel_task
        self._first_cancel = threading.Lock()

    def running(self) -> bool:
        return self.on_a_worker and not self.done()

    def cancel(self) -> bool:
        """Cancel the task. If it is running, its worker is killed."""
        cancelled = super().cancel()
        if cancelled and self._first_cancel.acquire(blocking=False):
            self.set_running_or_notify_cancel()  # wakes `wait` and `as_completed`
            self._cancel_task()
        return cancelled
