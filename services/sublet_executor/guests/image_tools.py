"""What a node offers jobs that have an image: its Apptainer, and the files of NVIDIA's driver."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from typing import NamedTuple

_DRIVER_LIBRARY = re.compile(r"lib(cuda|cudadebugger|nvcuvid|nvoptix|nvidia-[\w-]+|\w+_nvidia)\.so[.0-9]*")
_LDCONFIG_SECONDS = 10


class ImageTools(NamedTuple):
    apptainer: str | None
    driver_files: list[str]


def find() -> ImageTools:
    """Look where the node's own programs would: in its PATH, its LD_LIBRARY_PATH and the loader's cache."""
    if not (apptainer := shutil.which("apptainer")):
        return ImageTools(None, [])
    libraries: list[str] = []
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        with suppress(OSError):
            libraries += [os.path.join(os.path.abspath(folder), it) for it in os.listdir(folder)]
    with suppress(OSError, subprocess.TimeoutExpired):
        listed = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, timeout=_LDCONFIG_SECONDS)
        libraries += re.findall(r"\(libc6,.*64.*\) => (.*)", os.fsdecode(listed.stdout))
    by_name = {os.path.basename(it): it for it in reversed(libraries)}
    driver = [path for name, path in by_name.items() if _DRIVER_LIBRARY.fullmatch(name)]
    return ImageTools(os.path.realpath(apptainer), [*driver, *filter(None, [shutil.which("nvidia-smi")])])
