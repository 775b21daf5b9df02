"""Sets limits through systemd, which would undo a direct write to the files of a slice that it owns."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from sublet_warden.slices import unit_of
from sublet_warden.wanted_limits import CORE, Resource

_PROPERTIES = {"cpu": "CPUQuota", "memory": "MemoryMax"}
_ANSWER_SECONDS = 10


def owns(root: str) -> bool:
    """Whether systemd manages the slices under this root. A unit's name fixes its place, so only one root can be."""
    return root == "/user.slice" and os.path.isdir("/run/systemd/system")


def set_limit(uid: int, resource: Resource, value: int | None) -> None:
    """Set a limit until the next boot, whether or not the user is logged in. Raises `OSError`."""
    if resource == "cpu":
        text = "" if value is None else f"{value * 100 / CORE:.2f}".removesuffix(".00") + "%"
    else:
        text = "infinity" if value is None else str(value)
    command = ["systemctl", "--no-ask-password", "--runtime", "set-property", unit_of(uid)]
    try:
        done = subprocess.run(
            [*command, f"{_PROPERTIES[resource]}={text}"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_ANSWER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"systemd did not answer in {_ANSWER_SECONDS}s") from None
    if done.returncode:
        raise OSError(f"systemctl: {done.stderr.decode(errors='replace').strip()}")


def has_drop_in(uid: int, resource: Resource) -> bool:
    return _drop_in(uid, resource).exists()


def remove_drop_in(uid: int, resource: Resource) -> None:
    """Delete the file that `set_limit` made. It would override what an admin later writes in the slice's unit."""
    with suppress(OSError):
        _drop_in(uid, resource).unlink()
        _drop_in(uid, resource).parent.rmdir()


def _drop_in(uid: int, resource: Resource) -> Path:
    return Path(f"/run/systemd/system.control/{unit_of(uid)}.d/50-{_PROPERTIES[resource]}.conf")
