"""A future that can be cancelled while it runs."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


class TaskFuture(Future[_T]):
    """To its base class it stays pending until it is done, because that class cancels nothing else."""

    def __init__(self, withdraw: Callable[[], None]) -> None:
        super().__init__()
        self.on_a_worker = False
        self._withdraw = withdraw
        self._first_cancel = threading.Lock()

    def running(self) -> bool:
        return self.on_a_worker and not self.done()

    def cancel(self) -> bool:
        """Also stops a task that is running, by killing its worker."""
        cancelled = super().cancel()
        if cancelled and self._first_cancel.acquire(blocking=False):
            self.set_running_or_notify_cancel()  # wakes `wait` and `as_completed`
            self._withdraw()
        return cancelled
