"""Adds up a lease's use of its GPUs, from the readings that the node takes anyway."""

from collections.abc import Iterable

from sublet.contracts.lease_usage import highest
from sublet.contracts.sensor_link import Reading

# The driver's utilization covers up to a second. In less time than that, a GPU that looks unused may not be.
_LEAST_SECONDS = 1.0
# A reading says nothing about the part of a gap that is longer than this.
_LONGEST_GAP_SECONDS = 1.0


class _OneGpu:
    def __init__(self, since: float) -> None:
        self.read_at = since
        self.seconds = 0.0
        self.percent_seconds = 0.0
        self.peak_bytes = 0
        # The guest was on the GPU, and the driver did not say how much memory it had.
        self.hides_memory = False

    @property
    def known_peak_bytes(self) -> int | None:
        surely_unused = self.seconds >= _LEAST_SECONDS and not self.hides_memory
        return self.peak_bytes if self.peak_bytes or surely_unused else None


class GpuTally:
    def __init__(self, lease_id: str, uuids: Iterable[str], since: float) -> None:
        self._lease_id = lease_id
        self._gpus = {uuid: _OneGpu(since) for uuid in uuids}

    def add(self, reading: Reading) -> None:
        """Count a reading. One that is repeated, failed or shows an owner at work counts for nothing."""
        gpu, utilization_pct = self._gpus[reading.gpu.uuid], reading.gpu.utilization_pct
        if reading.read_at <= gpu.read_at:
            return
        seconds, gpu.read_at = min(reading.read_at - gpu.read_at, _LONGEST_GAP_SECONDS), reading.read_at
        if not reading.readable or reading.owner or utilization_pct is None:
            return
        gpu.seconds += seconds
        # While the guest is not on the GPU, any utilization is what an earlier program left in the counter.
        if self._lease_id in reading.guests:
            gpu.percent_seconds += min(utilization_pct, 100) * seconds
            gpu.peak_bytes = max(gpu.peak_bytes, reading.guests_memory_bytes or 0)
            gpu.hides_memory |= reading.guests_memory_bytes is None

    @property
    def utilization_pct(self) -> float | None:
        gpus = self._gpus.values()
        if any(it.seconds < _LEAST_SECONDS for it in gpus):
            return None
        return round(sum(it.percent_seconds / it.seconds for it in gpus) / len(gpus), 1)

    @property
    def peak_memory_bytes(self) -> int | None:
        peaks = [it.known_peak_bytes for it in self._gpus.values()]
        return max(filter(None, peaks), default=highest(peaks))
