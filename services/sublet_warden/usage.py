"""Computes each user's use between two scans of the host."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from sublet.contracts.base import encode
from sublet.contracts.health_api import GpuLoad
from sublet.contracts.usage import HostUsage, ProgramUse, UserUse

_TOP_PROGRAMS = 10
_MOST_GROUPS = 256
_MOST_USERS = 4096
_MOST_REPORT_BYTES = 2**20 - 2**12


class Process(NamedTuple):
    pid: int
    started_at: float
    path: str | None
    name: str
    cpu_seconds: float
    # The CPU time of the children that it has waited for.
    reaped_cpu_seconds: float
    memory_bytes: int


class GpuShare(NamedTuple):
    utilization_pct: int | None
    memory_bytes: int | None


class Consumer(NamedTuple):
    """What one login user's slice, or one lease's guest, is using."""

    kind: Literal["login", "guest"]
    user: str
    processes: tuple[Process, ...]
    # A running total, or None where nothing keeps one.
    cpu_seconds: float | None
    memory_bytes: int | None
    gpus: tuple[GpuShare, ...] = ()
    uid: int | None = None
    groups: tuple[str, ...] = ()


class HostScan(NamedTuple):
    clock: float
    # By slice or lease.
    consumers: dict[str, Consumer]


def total(values: Iterable[int | None]) -> int | None:
    listed = list(values)
    return None if None in listed else sum(filter(None, listed))


def shares_of(pids: set[int], gpus: Iterable[GpuLoad]) -> tuple[GpuShare, ...]:
    return tuple(
        GpuShare(gpu.utilization_pct, total(sizes))
        for gpu in gpus
        if (sizes := [it.memory_bytes for it in gpu.owners or () if it.pid in pids])
    )


def between(earlier: HostScan, later: HostScan, idle_utilization_pct: float) -> tuple[UserUse, ...]:
    seconds = later.clock - earlier.clock
    seen = {(it.pid, it.started_at): it.cpu_seconds for c in earlier.consumers.values() for it in c.processes}

    def spent(process: Process) -> float:
        # A process that is older than the last scan, but was not in it, was moved here. Its past is not counted.
        unseen = 0 if process.started_at >= earlier.clock - 0.02 else process.cpu_seconds
        return max(process.cpu_seconds - seen.get((process.pid, process.started_at), unseen), 0)

    def spent_by(key: str) -> float:
        consumer, before = later.consumers[key], earlier.consumers.get(key)
        listed = sum(map(spent, consumer.processes))
        if consumer.cpu_seconds is None or before is None or before.cpu_seconds is None:
            return listed
        # A total that has fallen belongs to a slice that was made again.
        growth = consumer.cpu_seconds - before.cpu_seconds
        return listed if growth < 0 else growth

    keys_of: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key, consumer in later.consumers.items():
        if consumer.processes:
            keys_of[consumer.kind, consumer.user].append(key)
    users = []
    for _, keys in sorted(keys_of.items()):
        consumers = [later.consumers[key] for key in keys]
        gpus = [gpu for consumer in consumers for gpu in consumer.gpus]
        users.append(
            UserUse(
                kind=consumers[0].kind,
                user=consumers[0].user,
                uid=consumers[0].uid,
                groups=consumers[0].groups[:_MOST_GROUPS],
                cpu_cores=sum(map(spent_by, keys)) / seconds,
                memory_bytes=total(consumer.memory_bytes for consumer in consumers),
                programs=_programs([(it, spent(it) / seconds) for c in consumers for it in c.processes]),
                gpus=len(gpus),
                idle_gpus=total(
                    None if it.utilization_pct is None else it.utilization_pct <= idle_utilization_pct
                    for it in gpus
                ),
                gpu_memory_bytes=total(gpu.memory_bytes for gpu in gpus),
            )
        )
    return tuple(users)


def _programs(processes: Sequence[tuple[Process, float]]) -> tuple[ProgramUse, ...]:
    grouped: dict[tuple[str | None, str], list[tuple[int, float]]] = defaultdict(list)
    for process, cores in processes:
        grouped[process.path, process.name].append((process.memory_bytes, cores))
    programs = [
        ProgramUse(
            path=path,
            name=name,
            processes=len(uses),
            cpu_cores=sum(cores for _, cores in uses),
            memory_bytes=sum(size for size, _ in uses),
        )
        for (path, name), uses in grouped.items()
    ]
    largest = sorted(programs, key=lambda it: -it.memory_bytes)
    busiest = sorted(largest, key=lambda it: -it.cpu_cores)
    return tuple(dict.fromkeys(busiest[:_TOP_PROGRAMS] + largest[:_TOP_PROGRAMS]))


def encoded(report: HostUsage) -> bytes:
    """Encode a report to fit one message. It drops the quietest users' programs first, and then those users."""
    users = sorted(report.users, key=lambda it: -(it.cpu_cores or 0))[:_MOST_USERS]
    report, detailed = replace(report, applied=report.applied[:_MOST_USERS]), len(users)
    while len(data := encode(replace(report, users=tuple(users)))) > _MOST_REPORT_BYTES:
        if detailed:
            detailed //= 2
            users[detailed:] = [replace(it, programs=()) for it in users[detailed:]]
        else:
            users = users[: len(users) * 3 // 4]
            report = replace(report, applied=report.applied[: len(report.applied) * 3 // 4])
    return data
