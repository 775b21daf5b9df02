"""How much room the store has, and how much of it each user may have. These are pure functions.

Half of the room is divided equally among the fleet's users, and is theirs whatever the others do. The other half
goes to whoever comes first.
"""

from collections.abc import Mapping

from sublet.contracts.storage import DiskSpace
from sublet.files import blobs
from sublet.units import format_size

_GIB = 2**30
# For S3, which has no disk to measure.
_DEFAULT_ROOM_BYTES = 1024 * _GIB
# Even a tiny blob takes a record in the store, and its job's record stays in the scheduler's memory.
_LEAST_CHARGE_BYTES = 2**14


def charge(blob: str) -> int:
    return max(blobs.size_of(blob), _LEAST_CHARGE_BYTES)


def room(disk: DiskSpace | None, used_bytes: int, setting: int | None) -> int:
    """The setting, or else half of the disk. Either way a part of the disk stays free, for the journal and the owner."""
    if disk is None:
        return setting or _DEFAULT_ROOM_BYTES
    available = disk.free_bytes + used_bytes
    floor = min(max(disk.size_bytes // 10, _GIB), 100 * _GIB, available // 2)
    return min(setting or disk.size_bytes // 2, available - floor)


def share(user: str, used: Mapping[str, int], room_bytes: int, users: int, setting: int | None) -> int:
    others = [size for name, size in used.items() if name != user]
    if setting or users <= 1:
        return max(min(setting or room_bytes, room_bytes - sum(others)), 0)
    assured = room_bytes // (2 * users)
    common = room_bytes // 2 - sum(max(size - assured, 0) for size in others)
    return max(min(assured + max(common, 0), room_bytes - sum(others)), 0)


def why_full(used_bytes: int, share_bytes: int, needed_bytes: int) -> str:
    return (
        f"your share of the store is full: this save needs {format_size(needed_bytes)}, and you use "
        f"{format_size(used_bytes)} of {format_size(share_bytes)}; free some with: sublet discard ID, "
        "or ask the admin for more (checkpoints.storage, storage.share or storage.url)"
    )
