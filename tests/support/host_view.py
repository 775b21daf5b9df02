"""Prefixes for a command that give it other mounts than the machine has. They need root, and change nothing outside."""

import os
import shlex
import sys
import sysconfig
from pathlib import Path

import sublet

ALICE_UID, OWNER_UID = 61001, 61002


def _after(*commands):
    script = " && ".join(shlex.join(map(str, it)) for it in commands)
    return ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh"]


def with_mounts(*pairs):
    """Each pair has a folder, and the path at which it is shown."""
    return _after(*(("mount", "--rbind", *it) for it in pairs))


def as_in_a_container(with_hosts_proc):
    """Part of /proc is covered, as a container engine and NVIDIA's toolkit both do."""
    whole = [("mkdir", "/run/host-proc"), ("mount", "--bind", "/proc", "/run/host-proc")]
    return _after(
        ("mount", "-t", "tmpfs", "none", "/run"),
        *(whole if with_hosts_proc else ()),
        ("mount", "-t", "tmpfs", "none", "/proc/driver"),
    )


def python_in(folder):
    """The interpreter of a `SharedHost`'s software, and the variables with which it finds Sublet and CuPy."""
    program = f"{folder}/python/bin/python{sysconfig.get_python_version()}"
    path = ":".join(f"{folder}/{name}" for name in ("cupy", "libs", "packages"))
    return program, {"PYTHONPATH": path, "LD_LIBRARY_PATH": f"{folder}/python/lib"}


class SharedHost:
    """A host with the accounts alice and olga, whose homes are in /srv/home. `srv` is that /srv, seen from outside.

    This Python and its packages are both in /usr/src, which is a system folder, and in /srv/software, which is not.
    """

    def __init__(self, folder):
        self.srv = folder / "srv"
        accounts = Path("/etc/passwd").read_text()
        for name, uid in (("alice", ALICE_UID), ("olga", OWNER_UID)):
            self.make(f"home/{name}", uid)
            accounts = f"{name}:x:{uid}:{uid}::/srv/home/{name}:/bin/sh\n{accounts}"
        (folder / "passwd").write_text(accounts)
        (self.srv / "home/olga/.env").write_text("hunter2")
        (self.srv / "home/olga/.env").chmod(0o644)
        software = {
            "python": Path(sys.base_prefix),
            "packages": Path(sysconfig.get_path("purelib")),
            "libs": Path(sublet.__file__).parents[1],
            "cupy": Path(sys.prefix, "cupy"),
        }
        mounts = [(it, self.make(f"software/{name}")) for name, it in software.items() if it.exists()]
        self.prefix = _after(
            *(("mount", "--bind", "-o", "ro", *it) for it in mounts),
            ("mount", "--rbind", self.srv, "/srv"),
            ("mount", "--rbind", self.srv / "software", "/usr/src"),
            ("mount", "--bind", folder / "passwd", "/etc/passwd"),
        )

    def make(self, name, uid=0):
        (folder := self.srv / name).mkdir(parents=True)
        os.chown(folder, uid, uid)
        return folder
