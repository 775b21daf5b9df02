"""Where Sublet keeps things. This is on the claim path, so it uses `os` alone."""

import os

FLEET_NODE_DIR = "/run/sublet"
# For what a fleet's node must remember across a reboot.
FLEET_PERSISTENT_DIR = "/var/lib/sublet"

# In a fleet's folder.
BROKER_FILE = "broker.json"
ROSTER_FILE = "roster.json"

# In a state folder.
CONNECT_FILE = "connect.json"
SERVICES_FILE = "services.json"
SUPERVISOR_LOCK = "supervisor.lock"
NODE_DIR = "node"

# In a node's folder.
CLAIMS_DIR = "claims"
CONTROL_SOCKET = "control.sock"
EXECUTOR_LOCK = "executor.lock"
HEALTH_SOCKET = "health.sock"
HOLD_FILE = "hold/open"
OWNER_SOCKET = "owner.sock"
SENSOR_SOCKET = "sensor.sock"
SIMULATED_DIR = "simulated"


def _xdg(variable: str, default: str) -> str:
    return os.path.join(os.environ.get(variable) or os.path.expanduser(default), "sublet")


def state_dir(given: str | os.PathLike[str] | None = None) -> str:
    """The folder of a personal cluster."""
    chosen = given or os.environ.get("SUBLET_STATE") or _xdg("XDG_STATE_HOME", "~/.local/state")
    return os.path.abspath(os.path.expanduser(chosen))


def credentials_file() -> str:
    return os.path.join(_xdg("XDG_CONFIG_HOME", "~/.config"), "credentials.json")


def cache_dir() -> str:
    return _xdg("XDG_CACHE_HOME", "~/.cache")


def own_node_dir() -> str:
    """This machine's default node folder. It need not exist, since a Slurm job can start before Sublet does."""
    return os.path.join(state_dir(), NODE_DIR) if os.environ.get("SUBLET_STATE") else FLEET_NODE_DIR


def node_dirs(state: str | os.PathLike[str] | None = None) -> list[str]:
    """The folders of the nodes on this machine that a caller means. Never empty.

    If the caller named a state folder and it has a node, that is the only one. Otherwise the fleet's and the
    personal folder both count, so that a personal cluster tried once does not hide the fleet's node for ever.
    """
    personal = os.path.join(state_dir(state), NODE_DIR)
    if (state or os.environ.get("SUBLET_STATE")) and has_a_node(personal):
        return [personal]
    return [path for path in (FLEET_NODE_DIR, personal) if os.path.isdir(path)] or [personal]


def has_a_node(node_dir: str) -> bool:
    """Whether an executor has run there. The folder alone does not show that, since a claim may have made it."""
    return any(os.path.lexists(os.path.join(node_dir, name)) for name in (EXECUTOR_LOCK, OWNER_SOCKET))


def persistent_dir(node_dir: str) -> str:
    """The folder for what is large or must outlast a reboot. A fleet's node folder is in /run, which is memory."""
    if node_dir == FLEET_NODE_DIR and (os.geteuid() == 0 or os.access(FLEET_PERSISTENT_DIR, os.W_OK)):
        return FLEET_PERSISTENT_DIR
    return node_dir


def write_atomically(path: str | os.PathLike[str], data: bytes, mode: int = 0o600) -> None:
    """Replace a file so that a reader, or a power cut, finds the old one or the new one."""
    draft = f"{os.fspath(path)}.{os.getpid()}.tmp"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, mode)
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise
    sync_folder(os.path.dirname(os.fspath(path)) or ".")


def sync_folder(folder: str | os.PathLike[str]) -> None:
    """Flush a folder to the disk. A rename does not survive a power cut until its folder has been flushed."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
