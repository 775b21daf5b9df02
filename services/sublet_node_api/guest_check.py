"""Whether a connection from this machine comes from a guest."""

import ipaddress
import os
from contextlib import suppress

from sublet.host import processes


def _as_listed(host: str) -> set[bytes]:
    """The ways that /proc/net may write an address: as native 32-bit words, and IPv4 perhaps mapped into IPv6."""
    host = host.removeprefix("::ffff:")
    forms = [host] if ":" in host else [host, f"::ffff:{host}"]
    packed = (memoryview(ipaddress.ip_address(form).packed).cast("I") for form in forms)
    return {b"".join(b"%08X" % word for word in words) for words in packed}


def _inode(host: str, port: int, our_port: int) -> int:
    ends = {b"%s:%04X" % (address, port) for address in _as_listed(host)}
    for table in ("tcp", "tcp6"):
        for line in processes.read(f"/proc/net/{table}").splitlines()[1:]:
            fields = line.split()
            if fields[1] in ends and fields[2].endswith(b":%04X" % our_port) and fields[9] != b"0":
                return int(fields[9])
    return 0


def is_guest(host: str, port: int, our_port: int, executor_pid: int) -> bool:
    """Whether a guest holds this connection. A caller that has hung up counts as none, since the owner comes first."""
    inode = _inode(host, port, our_port)
    if not inode:
        return False
    for pid in processes.descendants(executor_pid):
        with suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{name}") == f"socket:[{inode}]":
                        return True
    return False
