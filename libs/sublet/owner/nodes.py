"""The nodes that an owner talks to: those in the usual folders, and any on this machine that has real GPUs."""

from __future__ import annotations

import os

from sublet.host import paths, unix_sockets
from sublet.owner import markers

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Collection, Iterator


class Nodes:
    def __init__(self, folders: list[str], whole_machine: bool) -> None:
        # By the node's key.
        self.folders = {markers.key(folder): folder for folder in folders}
        self.whole_machine = whole_machine

    def __str__(self) -> str:
        return " or ".join(self.folders.values())

    def dial(self, timeout: float, skip: Collection[str] = ()) -> Iterator[tuple[str, socket.socket]]:
        """Connect to each executor that listens, and yield it with its node's key. Raises `OSError` if unsure."""
        reached = set(skip)
        for key, folder in self.folders.items():
            if key not in skip:
                try:
                    sock = unix_sockets.connect(folder, paths.OWNER_SOCKET, timeout)
                except OSError:
                    continue
                reached.add(key)
                yield key, sock
        if self.whole_machine or not reached.issuperset(self.folders):
            for key, name in self._marked("owners"):
                if key not in reached:
                    try:
                        sock = unix_sockets.connect_to(markers.address(name), timeout)
                    except (ConnectionError, BlockingIOError):  # it has just gone, or is far behind
                        continue
                    yield key, sock

    def have_guests(self, skip: Collection[str]) -> bool:
        """Whether the markers show a guest on any node that is not in `skip`. This needs no executor."""
        folders = [folder for key, folder in self.folders.items() if key not in skip]
        if not (folders or self.whole_machine):
            return False
        if any(map(markers.guests_locked, folders)):
            return True
        return any(key not in skip for key, _ in self._marked("guests"))

    def _marked(self, kind: str) -> Iterator[tuple[str, str]]:
        for name in sorted(markers.names(f"{kind}/")):
            _, key, gpus, *_ = f"{name}/".split("/")
            if key in self.folders or (self.whole_machine and gpus == markers.REAL):
                yield key, name


def find(state: str | os.PathLike[str] | None) -> Nodes:
    """The nodes to claim on. If the caller named a state folder and it has a node, that is the only one."""
    named = os.path.join(paths.state_dir(state), paths.NODE_DIR)
    if (state or os.environ.get("SUBLET_STATE")) and (
        paths.has_a_node(named) or markers.names(f"owners/{markers.key(named)}/")
    ):
        return Nodes([named], whole_machine=False)
    return Nodes(paths.node_dirs(state), whole_machine=True)
