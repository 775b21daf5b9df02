"""A driver for simulated GPUs. `sublet.simulated` is the side that uses them."""

import json
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from sublet.contracts.health import Vitals
from sublet.owner.lockfile import is_locked
from sublet.simulated import MEMORY_BYTES, MODEL, impairment_in
from sublet_sensor.samples import Identity, Process, Sample, Unreadable


class Simulated:
    def __init__(self, folder: Path, node: str, count: int) -> None:
        self._folder = folder
        self._uuids = [f"GPU-{uuid.uuid5(uuid.NAMESPACE_URL, f'sublet:{node}:{i}')}" for i in range(count)]
        self._gpu_folders = [str(folder / f"{index}_{name}") for index, name in enumerate(self._uuids)]

    def open(self) -> int:
        for folder in self._gpu_folders:
            os.makedirs(folder, exist_ok=True)
            os.chmod(folder, 0o1777)  # anyone may use a GPU
        for old in self._folder.iterdir():
            if str(old) not in self._gpu_folders:
                shutil.rmtree(old, ignore_errors=True)
        return len(self._uuids)

    def identify(self, index: int) -> Identity:
        return Identity(uuid=self._uuids[index], model=MODEL, simulated=True)

    def let_go(self) -> None:
        """Nothing is held between readings."""

    def vitals(self, index: int) -> Vitals:
        impairment = impairment_in(self._gpu_folders[index])
        return Vitals(
            ecc_volatile=int(impairment == "ecc"),
            remap_pending=False,
            temperature_c=85 if impairment == "hot" else 35,
            clock_reasons=0,
            xids=(),
        )

    def sample(self, index: int, per_process: bool) -> Sample:
        folder = self._gpu_folders[index]
        try:
            names = os.listdir(folder)
        except OSError:
            raise Unreadable(f"the simulated GPU's folder is gone: {folder}") from None
        memory: dict[int, int] = {}
        busy: dict[int, int] = {}
        for name in names:
            if not name.startswith(".") and (use := _live_use(f"{folder}/{name}")):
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


def _live_use(path: str) -> tuple[int, int, int] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            if is_locked(descriptor):
                use = json.loads(os.read(descriptor, 4096))
                return int(use["pid"]), int(use["memory_bytes"]), int(use["utilization_pct"])
        finally:
            os.close(descriptor)
        os.unlink(path)
    return None
