"""Makes an unpacked image this process's root, read-only, with the folders that the job had outside it."""

from __future__ import annotations

import os
from contextlib import suppress

from sublet_executor.keeper.runtimes import stand_in_mounts

# Where Apptainer, too, puts the driver's libraries.
DRIVER_FOLDER = "/.singularity.d/libs"
_ALWAYS = ("/proc", "/dev", "/sys", "/run", "/tmp", "/var/tmp")
_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/passwd", "/etc/group")
# The host's software never shows through.
SOFTWARE = frozenset(
    ("usr", "etc", "opt", "var", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "boot", "nix")
)


def _is_vacant(path: str) -> bool:
    try:
        return not os.path.islink(path) and not os.listdir(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def enter(root: str, shown: list[str], driver_files: list[str]) -> None:
    """Show each folder of `shown` at its own path, and any at the top of the host that the image lacks or has empty."""
    cwd = os.getcwd()
    stand_in_mounts.take_own_mounts()
    tops = [f"/{it}" for it in os.listdir("/") if it not in SOFTWARE and _is_vacant(f"{root}/{it}")]
    folders = sorted({*filter(os.path.isdir, tops), *shown, cwd} - {"/", *(f"/{it}" for it in SOFTWARE)})
    # Sources are opened first. Mount points are made once inside, where the image's links cannot lead out.
    sources = {}
    for path in dict.fromkeys((*_ALWAYS, *folders, *_FILES, *driver_files)):
        with suppress(FileNotFoundError, PermissionError):
            sources[path] = os.open(path, os.O_PATH)
    stand_in_mounts.change_root(root)
    for path, descriptor in sources.items():
        if path in driver_files:
            path = f"{DRIVER_FOLDER}/{os.path.basename(path)}"
        if not (os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(descriptor))):
            stand_in_mounts.show(f"/proc/self/fd/{descriptor}", path, follow=True)
        os.close(descriptor)
    stand_in_mounts.make_read_only("/")
    os.chdir(cwd)
