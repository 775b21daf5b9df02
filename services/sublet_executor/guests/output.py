"""A guest's output: read from its pipes at a bounded pace, and held until the broker has stored it.

Past the size cap only the end is kept, since that is where a traceback is. A guest that writes faster
than the pace blocks on its own pipe, so a flood costs the executor almost nothing.
"""

import asyncio
import fcntl
import os
from collections import deque
from collections.abc import Callable
from itertools import islice

from sublet.contracts.jobs import LogChunk, OutputStream
from sublet.units import format_size
from sublet_executor.core import stderr_tail

_READ_BYTES = 2**16
_PAUSE_SECONDS = 0.005
_CHUNK_BYTES = 2**16
_TAIL_BYTES = 2**16
# Each chunk costs the broker a write. The more that a trickle has made, the longer it gathers for the next.
_GATHER_SECONDS_PER_CHUNK = 0.0005
_MAX_GATHER_SECONDS = 2.0


class Output:
    def __init__(self, attempt: int, cap_bytes: int, on_data: Callable[[], None]) -> None:
        self.finished = False
        # The end of standard error, whatever the cap has dropped.
        self.last_errors = b""
        self._on_all_stored: Callable[[], None] = lambda: None
        self._attempt = attempt
        self._on_data = on_data
        self._loop = asyncio.get_running_loop()
        self._tail_bytes = min(_TAIL_BYTES, cap_bytes // 4)
        self._cap_bytes = cap_bytes
        self._room = cap_bytes - self._tail_bytes
        self._queued: deque[tuple[OutputStream, bytearray]] = deque()
        self._sending: LogChunk | None = None
        self._sent = 0
        self._gathering = False
        self._tail: dict[OutputStream, bytes] = {}
        self._over_bytes = 0
        self._pipes: dict[int, OutputStream] = {}

    @classmethod
    def kept_by(cls, keep: Callable[[LogChunk], None], cap_bytes: int) -> "Output":
        """Make an output that stays on the node, and passes each chunk to `keep`."""

        def on_data() -> None:
            while chunk := output.next_chunk():
                keep(chunk)
                output.stored()

        output = cls(1, cap_bytes, on_data)
        return output

    def open_pipe(self, stream: OutputStream) -> int:
        """Make a pipe, and return the guest's end, which the caller closes."""
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        self._pipes[ours] = stream
        self._listen(ours)
        return theirs

    @property
    def chunk_count(self) -> int:
        return self._sent + (self._sending is not None) + len(self._queued)

    def finish(self, on_all_stored: Callable[[], None]) -> None:
        """Take what is left in the pipes. Nothing more will be added."""
        for pipe in list(self._pipes):
            self._read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
            self._close(pipe)
        if dropped := self._over_bytes - sum(map(len, self._tail.values())):
            self.note(f"{format_size(dropped)} of output was dropped here")
        self._queued.extend((stream, bytearray(data)) for stream, data in self._tail.items())
        self._tail = {}
        self.finished, self._on_all_stored = True, on_all_stored
        if self._sent == self.chunk_count:
            on_all_stored()
        self._on_data()

    def next_chunk(self) -> LogChunk | None:
        """Return the chunk to store. It is the same each time, until `stored` is called."""
        due = self.finished or not self._gathering or len(self._queued) > 2
        if self._sending is None and self._queued and due:
            stream, data = self._queued.popleft()
            self._sending = LogChunk(self._attempt, self._sent, stream, bytes(data))
        return self._sending

    def stored(self) -> None:
        self._sending = None
        self._sent += 1
        if self.finished and not self._queued:
            self._on_all_stored()
        elif not self._gathering:
            self._gathering = True
            seconds = min(self._sent * _GATHER_SECONDS_PER_CHUNK, _MAX_GATHER_SECONDS)
            self._loop.call_later(seconds, self._gathered)

    def _gathered(self) -> None:
        self._gathering = False
        self._on_data()

    def _listen(self, pipe: int) -> None:
        if not self.finished and pipe in self._pipes:
            self._loop.add_reader(pipe, self._on_readable, pipe)

    def _on_readable(self, pipe: int) -> None:
        if self._read(pipe, _READ_BYTES):
            self._loop.remove_reader(pipe)
            self._loop.call_later(_PAUSE_SECONDS, self._listen, pipe)
        else:
            self._close(pipe)

    def _read(self, pipe: int, size: int) -> bool:
        """Read once. Returns False at the end of the pipe."""
        try:
            data = os.read(pipe, size)
        except BlockingIOError:
            return True
        for start in range(0, len(data), _CHUNK_BYTES):
            self._add(self._pipes[pipe], data[start : start + _CHUNK_BYTES])
        return bool(data)

    def _close(self, pipe: int) -> None:
        self._loop.remove_reader(pipe)
        os.close(pipe)
        del self._pipes[pipe]

    def _add(self, stream: OutputStream, data: bytes) -> None:
        if stream == "stderr":
            self.last_errors = (self.last_errors + data)[-stderr_tail.KEPT_BYTES :]
        if self._room > 0:
            kept, data = data[: self._room], data[self._room :]
            self._room -= len(kept)
            recent = (held for kind, held in islice(reversed(self._queued), 2) if kind == stream)
            if (last := next(recent, None)) is not None and len(last) < _CHUNK_BYTES:
                last.extend(kept)
            else:
                self._queued.append((stream, bytearray(kept)))
            self._on_data()
        if data:
            if not self._over_bytes:
                cap = format_size(self._cap_bytes)
                self.note(f"output has reached the cap of {cap}; its last lines follow when the attempt ends")
            self._over_bytes += len(data)
            # Each stream keeps its own end, so that a flood on one does not push out the other's.
            self._tail[stream] = (self._tail.get(stream, b"") + data)[-(self._tail_bytes // 2) :]

    def note(self, text: str) -> None:
        if self.finished:
            return
        self._queued.append(("sublet", bytearray(f"[sublet] {text}\n".encode())))
        self._on_data()
