"""A seccomp filter that makes each `fallocate` by a guest wait for the executor's word.

That call can take a whole disk at once, so no watch on free space is quick enough. The keeper puts the filter on
itself, once, and its guests inherit it.
"""

import ctypes
import errno
import os
import re
import struct

from sublet.host import processes

# For each machine: its number in seccomp's data, and the numbers of the calls `seccomp` and `fallocate`.
_MACHINES = {
    "x86_64": (0xC000003E, 317, 285),
    "aarch64": (0xC00000B7, 277, 47),
    "ppc64le": (0xC0000015, 358, 309),
}
# Before this, a call could not be let through once it had been held.
_OLDEST_KERNEL = (5, 5)
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NOTIFY, _ALLOW = 0x7FC00000, 0x7FFF0000
_SET_FILTER = 1
# A new listener, and no slowing of the guest by mitigations for speculation.
_FLAGS = 8 | 4


def _needs_setuid_helper() -> bool:
    """Whether CUDA has yet to run `nvidia-modprobe`, which cannot work in a process that may gain no privileges."""
    return os.path.exists("/proc/driver/nvidia") and not os.path.exists("/dev/nvidia-uvm")


def install() -> int | None:
    """Filter this process and its descendants. Returns the listener, or None if that cannot be done now."""
    system = os.uname()
    release = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    if system.machine not in _MACHINES or release < _OLDEST_KERNEL:
        return None
    machine, seccomp, fallocate = _MACHINES[system.machine]
    steps = [
        (_LOAD, 0, 0, 4),
        (_JUMP_IF_EQUAL, 0, 3, machine),
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 0, 1, fallocate),
        (_RETURN, 0, 0, _NOTIFY),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    arguments = (seccomp, _SET_FILTER, _FLAGS, ctypes.addressof(program))
    listener: int = processes.libc().syscall(*arguments)
    if listener < 0 and ctypes.get_errno() == errno.EACCES and not _needs_setuid_helper():
        processes.gain_no_privileges()  # which the kernel asks of an ordinary user
        listener = processes.libc().syscall(*arguments)
    return listener if listener >= 0 else None
