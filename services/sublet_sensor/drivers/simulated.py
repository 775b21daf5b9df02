"""The driver for simulated GPUs. Programs use those GPUs through `sublet.simulated`."""

import json
import os
import queue
import threading
import uuid
from contextlib import suppress
from pathlib import Path

from sublet.contracts.health import Vitals
from sublet.host.claim_reader import is_locked
from sublet.simulated import MEMORY_BYTES, MODEL, gpu_folders_in, impairment_in, pid_of
from sublet_sensor.drivers.interface import Identity, Listings, Process, Sample, Unreadable


class Simulated:
    def __init__(self, folder: Path, node: str, count: int) -> None:
        self._folder = folder
        self._uuids = [f"GPU-{uuid.uuid5(uuid.NAMESPACE_URL, f'sublet:{node}:{i}')}" for i in range(count)]
        self._gpu_folders = [str(folder / f"{index}_{name}") for index, name in enumerate(self._uuids)]
        self._ended_uses: queue.SimpleQueue[str] = queue.SimpleQueue()
        # Files are removed in a thread, because a removal waits for a frozen disk and a reading must not.
        threading.Thread(target=self._remove_ended_uses, daemon=True).start()

    def open(self) -> int:
        for folder in self._gpu_folders:
            _make(folder)
        for old in set(gpu_folders_in(str(self._folder))) - set(self._gpu_folders):
            with suppress(OSError):
                for use in Path(old).iterdir():
                    use.unlink()
                os.rmdir(old)
        return len(self._uuids)

    def identify(self, index: int) -> Identity:
        return Identity(uuid=self._uuids[index], model=MODEL, simulated=True)

    def detach(self) -> None:
        """There is nothing to detach from between readings."""

    def vitals(self, index: int) -> Vitals:
        impairment = impairment_in(self._gpu_folders[index])
        return Vitals(
            ecc_volatile=int(impairment == "ecc"),
            remap_pending=False,
            temperature_c=85 if impairment == "hot" else 35,
            clock_reasons=0,
            xids=(),
        )

    def sample(self, index: int, per_process: bool, last: Listings | None = None) -> Sample:
        folder = self._gpu_folders[index]
        try:
            names = os.listdir(folder)
        except FileNotFoundError:
            _make(folder)
            raise Unreadable(f"the simulated GPU's folder was removed: {folder}") from None
        memory: dict[int, int] = {}
        busy: dict[int, int] = {}
        for name in names:
            if name.startswith("."):
                continue
            if (use := _live_use(f"{folder}/{name}")) is None:
                self._ended_uses.put(f"{folder}/{name}")
            else:
                pid, memory_bytes, utilization_pct = use
                memory[pid] = memory.get(pid, 0) + memory_bytes
                busy[pid] = busy.get(pid, 0) + utilization_pct
        used = min(sum(memory.values()), MEMORY_BYTES)
        return Sample(
            processes=tuple(
                Process(pid=pid, memory_bytes=size, utilization_pct=busy[pid]) for pid, size in memory.items()
            ),
            utilization_pct=min(sum(busy.values()), 100),
            memory_total_bytes=MEMORY_BYTES,
            memory_used_bytes=used,
            memory_free_bytes=MEMORY_BYTES - used,
        )

    def _remove_ended_uses(self) -> None:
        while path := self._ended_uses.get():
            with suppress(OSError):
                os.unlink(path)


def memory_in_use(gpu_folder: str) -> int:
    uses = (_live_use(f"{gpu_folder}/{name}") for name in os.listdir(gpu_folder) if not name.startswith("."))
    return sum(use[1] for use in uses if use)


def _make(folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    os.chmod(folder, 0o1777)  # anyone may use a GPU


def _live_use(path: str) -> tuple[int, int, int] | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    try:
        if is_locked(descriptor):
            use = json.loads(os.read(descriptor, 4096))
            return pid_of(descriptor, use), int(use["memory_bytes"]), int(use["utilization_pct"])
    except (ValueError, KeyError, TypeError):
        raise Unreadable(f"{path} is in use, and damaged") from None
    finally:
        os.close(descriptor)
    return None
