"""The executor's end of its relays. Each lease that runs a `sublet.Executor`'s worker has one."""

from __future__ import annotations

import os
import socket
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from sublet.auth import logins
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.credentials import Credentials, Member
from sublet.contracts.leases import Grant
from sublet.contracts.relay import TICKET_VARIABLE, Ticket
from sublet.host.line_socket import LineSocket
from sublet_executor import helper_processes
from sublet_executor.core.lease import Cause
from sublet_executor.relay.order import Order
from sublet_worker.boot import SOCKET_VARIABLE

if TYPE_CHECKING:
    from sublet_executor.keeper.protocol import LaunchPlan

# With -P, a file in the working folder cannot stand in for a module.
_COMMAND = [sys.executable, "-P", "-m", "sublet_executor.relay"]


class _Relay(NamedTuple):
    pid: int
    link: LineSocket
    # It still lacks the path and the account.
    order: Order


class Relays:
    """`helpers` has the PIDs of the executor's children that are not guests."""

    def __init__(self, credentials: Credentials | None, helpers: set[int]) -> None:
        self._credentials = credentials
        self._helpers = helpers
        self._by_lease: dict[str, _Relay] = {}

    def start(self, grant: Grant) -> Cause | None:
        """Start a lease's relay, or say why its guest cannot run. Raises `OSError`."""
        assert self._credentials, "grants come over the bus"
        launch = grant.launch
        try:
            ticket = msgspec.json.decode(launch.env.get(TICKET_VARIABLE, ""), type=Ticket)
        except DECODE_ERRORS:
            problem = f"{TICKET_VARIABLE} is for sublet.Executor to set; leave it out of the job's variables"
            return Cause("failed", "could_not_start", problem, 126)
        user, _ = logins.tasks_login(logins.login(Member(launch.user, "user", "")), "")
        order = Order(
            credentials=replace(self._credentials, user=user, password=ticket.password),
            ticket=ticket,
            job_id=launch.job_id,
            attempt=launch.attempt,
            ranks=len(launch.ranks.own) if launch.ranks else 1,
        )
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), (os.POSIX_SPAWN_DUP2, 2, 1)]
            pid = os.posix_spawn(_COMMAND[0], _COMMAND, os.environ, file_actions=actions, setsid=True)
            self._helpers.add(pid)
            self._by_lease[grant.lease_id] = _Relay(
                pid, LineSocket(ours, lambda _: None, lambda: None), order
            )
            on_failure.pop_all()
        return None

    def serve(self, lease_id: str, folder: str | None, plan: LaunchPlan) -> None:
        """Have the relay listen in the lease's folder. The guest gets the socket's path in place of the ticket."""
        relay, account, path = self._by_lease[lease_id], plan["account"], f"{folder}/relay.sock"
        del plan["env"][TICKET_VARIABLE]
        plan["env"][SOCKET_VARIABLE] = path
        relay.link.send(encode(replace(relay.order, path=path, account=account and account[:2])))

    def end(self, lease_id: str) -> None:
        if relay := self._by_lease.pop(lease_id, None):
            relay.link.close()
            helper_processes.kill(relay.pid, self._helpers)
