"""The hold process, which holds each open of the hold file until the executor lets it go.

It fails open. When it dies the kernel lets every opener go, and a timer kills it if it stops turning its loop.
So it must never fork, nor open the hold file.

It writes one JSON line when it is ready or cannot work, and then one for each opener. The executor answers with an
opener's number to let it go, or with an empty line to say that it is still at work.
"""

import ctypes
import json
import os
import resource
import select
import signal
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sublet.host import processes
from sublet.owner.nodes import Nodes
from sublet_executor.hold import hold_file, opener

_DEAD_MAN_SECONDS = 2
_TURN_SECONDS = 0.5
# Under the 45 s after which the kernel breaks a lease.
_LONGEST_HOLD_SECONDS = 30.0
_SILENCE_SECONDS = 2.0
_POLL_GUESTS_SECONDS = 0.05
_SPARE_DESCRIPTORS = 4
_EXECUTOR = 0


def _start_dead_man_timer() -> Callable[[], None]:
    """Have the kernel send SIGKILL, which ends even a stopped process, unless the function returned keeps being called."""
    librt, timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
    on_expiry, delay = (
        struct.pack("Qii48x", 0, signal.SIGKILL, 0),
        struct.pack("4l", 0, 0, _DEAD_MAN_SECONDS, 0),
    )

    def postpone() -> None:
        if librt.timer_settime(timer, 0, delay, None):
            raise OSError(ctypes.get_errno(), "cannot set a timer")

    if librt.timer_create(time.CLOCK_MONOTONIC, on_expiry, ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), "cannot make a timer")
    postpone()
    return postpone


class HoldProcess:
    def __init__(self, file: hold_file.HoldFile, node_dir: str) -> None:
        self._file = file
        self._has_guests = partial(Nodes([node_dir], whole_machine=False).have_guests, ())
        # When each opener was first held, the oldest first.
        self._held: dict[int, float] = {}
        self._heard_at = 0.0
        self._received = b""
        self._orphaned = False

    def run(self, postpone_death: Callable[[], None]) -> None:
        checked_at = time.monotonic()
        while self._held or not (self._orphaned or self._file.failure):
            postpone_death()
            watched = [self._file.descriptor] if self._orphaned else [self._file.descriptor, _EXECUTOR]
            ready = select.select(watched, [], [], _POLL_GUESTS_SECONDS if self._held else _TURN_SECONDS)[0]
            if _EXECUTOR in ready:
                self._listen()
            if self._file.descriptor in ready:
                self._keep_spare_descriptors()
                has_guests = self._has_guests()
                for number, pid in self._file.new_openers(has_guests):
                    postpone_death()
                    self._hold(number, pid)
                    # With no guest to wait for, its claim can follow. The executor's own trials wait to be killed.
                    if not has_guests and processes.parent(pid) != os.getppid():
                        self._let_go(number)
            self._let_go_without_answer()
            if time.monotonic() - checked_at > _TURN_SECONDS and not (self._orphaned or self._file.failure):
                self._file.keep_in_place()
                checked_at = time.monotonic()
        if self._file.failure:
            raise self._file.failure

    def _hold(self, number: int, pid: int) -> None:
        if not self._held:
            self._heard_at = time.monotonic()
        self._held[number] = time.monotonic()
        if not self._orphaned:
            with suppress(ConnectionError):
                _say({"number": number, **opener.describe(pid)})

    def _listen(self) -> None:
        data = b""
        with suppress(ConnectionError):
            data = os.read(_EXECUTOR, 65536)
        self._orphaned, self._heard_at = not data, time.monotonic()
        *lines, self._received = (self._received + data).split(b"\n")
        for line in filter(None, lines):
            self._let_go(int(line))

    def _let_go(self, number: int) -> None:
        if self._held.pop(number, None):
            self._file.let_go(number)

    def _let_go_without_answer(self) -> None:
        """If the executor is dead or frozen, keepers kill their guests by themselves."""
        now = time.monotonic()
        silent = self._orphaned or now - self._heard_at > _SILENCE_SECONDS
        all_clear = self._held and silent and not self._has_guests()
        for number, since in list(self._held.items()):
            if all_clear or now - since > _LONGEST_HOLD_SECONDS:
                self._let_go(number)

    def _keep_spare_descriptors(self) -> None:
        """With no descriptor free, the kernel would fail an open. Openers are let go, the oldest first, to avoid that."""
        while True:
            spares: list[int] = []
            try:
                spares.extend(os.dup(_EXECUTOR) for _ in range(_SPARE_DESCRIPTORS))
                return
            except OSError:
                if not self._held:
                    raise
            finally:
                for descriptor in spares:
                    os.close(descriptor)
            self._let_go(next(iter(self._held)))


def _say(message: dict[str, object]) -> None:
    line = json.dumps(message).encode() + b"\n"
    while line:
        line = line[os.write(_EXECUTOR, line) :]


def main() -> None:
    """Run the process. Standard input is its socket to the executor. Arguments: the hold file, and the node's folder."""
    path, node_dir = sys.argv[1:]
    file = None
    try:
        postpone_death = _start_dead_man_timer()
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        file = hold_file.make(path)
        _say({"ready": True})
        HoldProcess(file, node_dir).run(postpone_death)
    except OSError as error:
        with suppress(OSError):
            _say({"error": f"cannot hold {path}: {error.strerror}"})
    finally:
        if file:  # a thread that waits for a disk would keep this process, and its descriptors, from ending
            file.close()
    os._exit(0)
