"""Who holds the other end of a connection from this machine: its account, and whether it is a guest."""

import ipaddress
import os
from contextlib import suppress
from typing import NamedTuple

from sublet.host import processes


class Sender(NamedTuple):
    uid: int
    inode: int


def _as_listed(host: str) -> set[bytes]:
    """The ways that /proc/net may write an address: as native 32-bit words, and IPv4 perhaps mapped into IPv6."""
    host = host.removeprefix("::ffff:")
    forms = [host] if ":" in host else [host, f"::ffff:{host}"]
    packed = (memoryview(ipaddress.ip_address(form).packed).cast("I") for form in forms)
    return {b"".join(b"%08X" % word for word in words) for words in packed}


def find(host: str, port: int, our_port: int) -> Sender | None:
    """Returns None for another host, and for a caller that has hung up, whose socket the kernel lists as root's."""
    ends = {b"%s:%04X" % (address, port) for address in _as_listed(host)}
    for table in ("tcp", "tcp6"):
        for line in processes.read(f"/proc/net/{table}").splitlines()[1:]:
            fields = line.split()
            if fields[1] in ends and fields[2].endswith(b":%04X" % our_port) and fields[9] != b"0":
                return Sender(int(fields[7]), int(fields[9]))
    return None


def is_guest(sender: Sender, executor_pid: int) -> bool:
    for pid in processes.descendants(executor_pid):
        with suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{name}") == f"socket:[{sender.inode}]":
                        return True
    return False
