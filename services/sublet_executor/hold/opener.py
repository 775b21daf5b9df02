"""What can be seen of a process that is waiting to open the hold file.

/proc/PID/environ shows only the variables that it started with, and programs choose their GPUs later than that.
So its present variables are read from its memory. That memory is a stranger's: every read is bounded, and nothing
is kept but the three variables that decide which GPUs it means.
"""

import os
import stat
import struct
from contextlib import suppress

from sublet.host import processes

_VARIABLES = (b"CUDA_VISIBLE_DEVICES=", b"CUDA_DEVICE_ORDER=", b"SLURM_JOB_ID=")
_MOST_VARIABLES = 8192
_LONGEST_VARIABLE_BYTES = 4096
_LARGEST_TABLE_BYTES = 2**25
_MOST_CACHED = 256
_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_POSITION_INDEPENDENT, _DYNAMIC_SYMBOLS = 3, 11
_UNREADABLE = (OSError, struct.error, IndexError, OverflowError, ValueError)

# By a file's device, inode and time: the address of `environ` in it, and whether that counts from where it is loaded.
_symbols: dict[tuple[int, int, int], tuple[int, bool] | None] = {}


def describe(pid: int) -> dict[str, object]:
    """The fields of `core.cuda_hold.Opener`."""
    maps = processes.read(f"/proc/{pid}/maps")
    entries = None
    with suppress(*_UNREADABLE):
        entries = _live_variables(pid, maps)
    if entries is None:
        entries = processes.read(f"/proc/{pid}/environ").split(b"\0")
    visible, order, slurm_job = (
        next(
            (
                it[len(name) : _LONGEST_VARIABLE_BYTES].decode(errors="replace")
                for it in entries
                if it.startswith(name)
            ),
            None,
        )
        for name in _VARIABLES
    )
    devices = f"/proc/{pid}/root/dev" if os.access(f"/proc/{pid}/root/dev", os.R_OK) else "/dev"
    names, dev_filesystem = [], None
    with suppress(OSError):
        names, dev_filesystem = os.listdir(devices), os.stat(devices).st_dev
    # Slurm keeps a job from other GPUs by a cgroup, which does not show in /dev.
    minors = [it[6:] for it in names if it.startswith("nvidia") and len(it) < 10 and slurm_job is None]
    uids = processes.read(f"/proc/{pid}/status").partition(b"\nUid:")[2].split()
    uid = int(uids[0]) if uids else None
    return {
        "pid": pid,
        "start_ticks": processes.start_ticks(pid),
        "uid": uid,
        "ancestors": processes.ancestors(pid),
        "program": os.fsencode(processes.program(pid)).decode(errors="replace"),
        "is_sensor": b"\0-m\0sublet_sensor" in processes.read(f"/proc/{pid}/cmdline", one_record=True),
        # If that is hidden, a user whom this node covers gets the benefit of the doubt.
        "has_cuda": b"libcuda.so" in maps if maps else uid == os.getuid() or os.getuid() == 0,
        "has_nvml": b"libnvidia-ml.so" in maps,
        "view": {
            "cuda_visible_devices": visible,
            "cuda_device_order": order,
            "minor_numbers": [int(it) for it in minors if it.isascii() and it.isdigit()],
            "dev_filesystem": dev_filesystem,
            "in_slurm": slurm_job is not None,
            "slurm_job": slurm_job,
        },
    }


def _live_variables(pid: int, maps: bytes) -> list[bytes] | None:
    if (address := _address_of_environ(pid, maps)) is None:
        return None
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        (array,), entries = struct.unpack("Q", os.pread(memory, 8, address)), []
        for index in range(_MOST_VARIABLES if array else 0):
            if not (pointer := struct.unpack("Q", os.pread(memory, 8, array + 8 * index))[0]):
                break
            if os.pread(memory, 32, pointer).startswith(_VARIABLES):
                entries.append(os.pread(memory, _LONGEST_VARIABLE_BYTES, pointer).partition(b"\0")[0])
        return entries
    finally:
        os.close(memory)


def _address_of_environ(pid: int, maps: bytes) -> int | None:
    """A program that uses the C library's `environ` has its own copy, which is then the only one in use."""
    program = os.readlink(b"/proc/%d/exe" % pid)
    files = [(b"/proc/%d/exe" % pid, maps.find(b" " + program + b"\n"))]
    for name in (b"/libc.so.6\n", b"/libc-2.", b"/ld-musl-"):
        if (at := maps.find(name)) >= 0:
            files.append((b"/proc/%d/root" % pid + _line_at(maps, at).split(maxsplit=5)[5], at))
    for path, at in files:
        if at >= 0 and (found := _cached_symbol(path)):
            address, is_relative = found
            return address + (int(_line_at(maps, at).partition(b"-")[0], 16) if is_relative else 0)
    return None


def _line_at(text: bytes, at: int) -> bytes:
    return text[text.rfind(b"\n", 0, at) + 1 : text.find(b"\n", at)]


def _cached_symbol(path: bytes) -> tuple[int, bool] | None:
    found = os.stat(path)
    if not stat.S_ISREG(found.st_mode):
        return None
    if (key := (found.st_dev, found.st_ino, found.st_mtime_ns)) not in _symbols:
        if len(_symbols) >= _MOST_CACHED:
            _symbols.clear()
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            _symbols[key] = _find_environ(file)
        finally:
            os.close(file)
    return _symbols[key]


def _find_environ(file: int) -> tuple[int, bool] | None:
    """Look `environ` up among the symbols that an ELF file defines."""
    header = os.pread(file, 64, 0)
    if not header.startswith(_ELF_64_LITTLE_ENDIAN):
        return None
    kind, table, count = struct.unpack("<16xH22xQ12xH2x", header)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", os.pread(file, 64 * count, table)))
    for section_kind, offset, size, link in sections:
        if section_kind == _DYNAMIC_SYMBOLS:
            names = os.pread(file, min(sections[link][2], _LARGEST_TABLE_BYTES), sections[link][1])
            symbols = os.pread(file, min(size, _LARGEST_TABLE_BYTES // 4), offset)
            for name, defined_in, address in struct.iter_unpack("<I2xHQ8x", symbols):
                if defined_in and names.startswith((b"__environ\0", b"environ\0"), name):
                    return address, kind == _POSITION_INDEPENDENT
            break
    return None
