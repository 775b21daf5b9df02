"""Reads the state folder of `sublet up`, for commands.

A running cluster writes a lost or damaged file again within a second, so a reader waits for that.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from sublet.contracts.base import Versioned
from sublet.contracts.scheduler_api import Status
from sublet.errors import SubletError, Unreachable
from sublet.host import folder_lock, paths
from sublet.host.state_file import Refuse, StateFile

_V = TypeVar("_V", bound=Versioned)
_T = TypeVar("_T")

_WAIT_SECONDS = 5.0
_RETRY_SECONDS = 0.05
WRITTEN_AGAIN = Refuse("sublet up writes it again when it can")


class Connection(Versioned, frozen=True):
    """The content of connect.json. A URL is null if its listener is off."""

    nats_url: str
    node_url: str | None = None
    gateway_url: str | None = None
    token: str = ""


def is_running(state: Path) -> bool:
    try:
        return folder_lock.is_held(state / paths.SUPERVISOR_LOCK)
    except OSError as error:
        raise SubletError(f"cannot tell whether a cluster runs in {state}: {error.strerror}") from None


def has_cluster(state: Path) -> bool:
    """Whether a cluster runs here, or was killed here and left its address behind."""
    return os.path.exists(state / paths.CONNECT_FILE) or is_running(state)


def read(state: Path, name: str, kind: type[_V]) -> _V:
    """One of the files of a running cluster. This can block for some seconds."""
    return _wait_for(state, lambda: _read_once(state / name, kind))


def connection(state: Path) -> Connection:
    return read(state, paths.CONNECT_FILE, Connection)


def services(state: Path) -> Status:
    _check_running(state)
    return read(state, paths.SERVICES_FILE, Status)


def connection_to_gateway(state: Path) -> Connection:
    """Like `connection`, but waits until the gateway, if there is one, listens at the URL given."""

    def read_once() -> Connection:
        found = _read_once(state / paths.CONNECT_FILE, Connection)
        listed = _read_once(state / paths.SERVICES_FILE, Status).services
        url = found.gateway_url
        if url and not any(it.running and it.metrics_url == f"{url}/metrics" for it in listed):
            raise SubletError(f"its gateway is down; see {state / 'logs/gateway.log'}")
        return found

    _check_running(state)
    return _wait_for(state, read_once)


def _read_once(path: Path, kind: type[_V]) -> _V:
    if found := StateFile(path, kind, WRITTEN_AGAIN).read():
        return found
    raise SubletError(f"{path} is missing; it is still starting, or cannot write to its disk")


def _wait_for(state: Path, read_once: Callable[[], _T]) -> _T:
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            return read_once()
        except SubletError as error:
            _check_running(state)
            if time.monotonic() > deadline:
                raise Unreachable(f"the cluster in {state} is running, but {error}") from None
        time.sleep(_RETRY_SECONDS)


def _check_running(state: Path) -> None:
    if is_running(state):
        return
    path = state / paths.CONNECT_FILE
    if os.path.exists(path) and not os.access(path, os.R_OK, effective_ids=True):
        raise SubletError(f"cannot read {path}; it belongs to whoever ran sublet up")
    raise Unreachable(
        f"no cluster is running in {state}; start one with: sublet up --simulate 4 "
        "(or set SUBLET_STATE to another, or SUBLET_CREDENTIALS for a fleet)"
    )
