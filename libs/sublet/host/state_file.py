"""The one way in which Sublet reads and writes a file that it keeps.

A write replaces the file whole, and is on the disk when it returns. A read refuses a newer file, and never
takes it for a damaged one. Only a file that does not exist counts as missing.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import msgspec

from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.stored import decode_stored
from sublet.errors import SubletError
from sublet.formats.text import decode_text
from sublet.host import paths
from sublet.host.event_loop import in_thread, pause

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_CHECK_SECONDS = 1.0
_MOST_UNSIZED_BYTES = 2**16


class Damaged(SubletError):
    """The file is not as Sublet wrote it."""


class Refuse(NamedTuple):
    """A rule for damage: raise `Damaged`, which names the file and gives this advice."""

    advice: str


class SetAside(NamedTuple):
    """A rule for damage: rename the file to NAME.damaged, log this consequence, and go on without it."""

    consequence: str


class StateFile(Generic[_T]):
    """A JSON file that holds one versioned record, or a list of them. Every failure is a `SubletError`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        kind: type[_T],
        if_damaged: Refuse | SetAside,
        *,
        mode: int = 0o600,
        indented: bool = False,
    ) -> None:
        self.path = Path(path)
        # Why `keep` could not write, until it can.
        self.problem: str | None = None
        self._kind = kind
        self._if_damaged = if_damaged
        self._mode = mode
        self._indented = indented
        self._on_disk: bytes | None = None
        self._writing = threading.Lock()
        self._saving = asyncio.Lock()

    def read(self) -> _T | None:
        """The stored value, or None if the file is missing, or was damaged and has been set aside."""
        data = self._bytes()
        if data is None:
            return None
        try:
            # Some of these files, such as credentials, pass through people's editors.
            value = decode_stored(decode_text(data).encode(), self._kind, str(self.path))
        except (ValueError, *DECODE_ERRORS) as error:
            self._on_damage(str(error) if data else "it is empty")
            return None
        self._on_disk = data
        return value

    def write(self, value: _T) -> None:
        """Store the value, unless the file holds it already. This blocks."""
        data = msgspec.json.format(encode(value)) + b"\n" if self._indented else encode(value)
        with self._writing:
            # After a failed sync the file can show the right bytes, though the disk lacks them.
            if data == self._on_disk == self._bytes():
                return
            self._on_disk = None
            try:
                paths.write_atomically(self.path, data, self._mode)
            except OSError as error:
                raise SubletError(f"cannot write {self.path}: {error.strerror}") from None
            self._on_disk = data

    async def save(self, value: _T) -> None:
        """`write`, in a thread that does not hold up the process's exit. Saves land in the order made."""
        async with self._saving:
            await in_thread(partial(self.write, value))

    async def keep(
        self, current: Callable[[], _T], changed: asyncio.Event | None = None, seconds: float = _CHECK_SECONDS
    ) -> None:
        """Keep the file equal to `current()` until cancelled, looking when `changed` is set and every `seconds`.

        So a failed write is tried again, and a file that is deleted or damaged meanwhile comes back.
        """
        changed = changed or asyncio.Event()
        while True:
            try:
                await self.save(current())
            except SubletError as error:
                if self.problem != str(error):
                    log.error("cannot save a file, and will keep trying", extra={"error": str(error)})
                self.problem = str(error)
            else:
                self.problem = None
            await pause(changed, seconds)

    def _bytes(self) -> bytes | None:
        try:
            with open(self.path, "rb") as file:  # a device or a pipe has no size, and may have no end
                return file.read(max(os.fstat(file.fileno()).st_size, _MOST_UNSIZED_BYTES))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise SubletError(f"cannot read {self.path}: {error.strerror}") from None

    def _on_damage(self, cause: str) -> None:
        if isinstance(self._if_damaged, Refuse):
            raise Damaged(f"{self.path} is damaged ({cause}); {self._if_damaged.advice}")
        log.error(f"{self.path} is damaged ({cause}); {self._if_damaged.consequence}")
        try:
            os.replace(self.path, f"{self.path}.damaged")
        except OSError as error:
            log.warning("cannot set a damaged file aside", extra={"error": str(error)})
