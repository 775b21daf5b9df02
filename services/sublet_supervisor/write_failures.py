"""Reporting the failures of a write that a supervisor makes again and again."""

from collections.abc import Iterator
from contextlib import contextmanager

from sublet.errors import SubletError
from sublet_supervisor.supervisor import say


class WriteFailures:
    """Each new reason for failing is reported once."""

    def __init__(self) -> None:
        self._last: str | None = None

    @contextmanager
    def reported(self) -> Iterator[None]:
        try:
            yield
            self._last = None
        except SubletError as error:
            if self._last != str(error):
                say(f"{error}; it will be tried again")
            self._last = str(error)
