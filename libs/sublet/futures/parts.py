"""Large pickles that many tasks share. The `Executor` holds one copy, and each worker fetches it once."""

import hashlib
import threading
import weakref

from sublet_worker.protocol import PIECE_BYTES, Part

_MAX_INLINE_BYTES = 16 * 1024


def digest(*data: bytes) -> bytes:
    found = hashlib.sha256()
    for it in data:
        found.update(it)
    return found.digest()


class Held:
    """Workers can fetch the data for as long as this object exists."""

    def __init__(self, data: bytes) -> None:
        self.data = data


class Parts:
    def __init__(self) -> None:
        self._held: weakref.WeakValueDictionary[bytes, Held] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def add(self, name: bytes, data: bytes, holders: list[Held]) -> Part:
        """`name` is a digest of the data. If the part leaves the data out, what holds it is added to `holders`."""
        if len(data) <= _MAX_INLINE_BYTES:
            return Part(name, len(data), data)
        with self._lock:
            holders.append(self._held.setdefault(name, Held(data)))
        return Part(name, len(data), None)

    def piece(self, name: bytes, offset: int) -> bytes | None:
        held = self._held.get(name)
        return held.data[offset : offset + PIECE_BYTES] if held else None
