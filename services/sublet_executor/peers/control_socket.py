"""The control socket, by which the node's HTTP API takes leases directly and passes on training samples,
and the warden asks who is on the node.

Only the node's own user can open it. A direct lease needs no broker, and is never renewed.
"""

import os
import socket
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.control_api import (
    ControlReply,
    ControlRequest,
    DirectLease,
    EndDirectLease,
    GetOverview,
    GetTenancy,
    Overview,
    StartDirectLease,
    Tenancy,
    TrainingSample,
)
from sublet.contracts.jobs import LogChunk
from sublet.contracts.leases import Launch, LeaseEnded
from sublet.contracts.owner_api import Denied
from sublet.host import paths
from sublet.host.event_loop import now
from sublet.host.line_socket import LineSocket
from sublet.host.unix_listener import FolderListener
from sublet_executor.core.lease import Effect
from sublet_executor.core.node import NodeState
from sublet_executor.guests.accounts import GuestAccounts
from sublet_executor.guests.output import Output

_LEASES_KEPT = 200
_OUTPUT_KEPT_BYTES = 2048

_decode = msgspec.json.Decoder(ControlRequest).decode


class ControlSocket:
    def __init__(
        self,
        node_dir: str,
        node: NodeState,
        policy: GuestAccounts,
        apply: Callable[[list[Effect]], None],
        on_sample: Callable[[tuple[int | str, ...]], None],
        tenancy: Callable[[], Tenancy],
    ) -> None:
        self._tenancy = tenancy
        self._node = node
        self._policy = policy
        self._apply = apply
        self._on_sample = on_sample
        self._leases: dict[str, DirectLease] = {}
        self.listener = FolderListener(node_dir, paths.CONTROL_SOCKET, 0o600, self._on_connection)

    def open_output(self, lease_id: str) -> Output:
        """There may be no broker to store it, so only its end is kept, in the lease's record."""

        def keep(chunk: LogChunk) -> None:
            if lease := self._leases.get(lease_id):
                self._leases[lease_id] = replace(
                    lease, output=(lease.output + chunk.text)[-_OUTPUT_KEPT_BYTES:]
                )

        return Output.kept_by(keep, 2**62)

    def ended(self, outcome: LeaseEnded) -> None:
        self._leases[outcome.lease_id] = replace(
            self._leases[outcome.lease_id],
            status=outcome.status,
            reason=outcome.reason,
            detail=outcome.detail,
            exit_code=outcome.exit_code,
        )
        for lease_id in [it.id for it in self._leases.values() if it.status != "running"][:-_LEASES_KEPT]:
            del self._leases[lease_id]

    def _on_connection(self, sock: socket.socket) -> None:
        link: LineSocket = LineSocket(sock, lambda line: link.send(encode(self._answer(line))), lambda: None)

    def _answer(self, line: bytes) -> ControlReply:
        try:
            request: ControlRequest = _decode(line)
        except DECODE_ERRORS as error:
            return Denied(
                f"the executor did not understand the request ({error}); restart the node if it is older"
            )
        match request:
            case GetTenancy():
                return self._tenancy()
            case TrainingSample(gpus=gpus):
                self._apply(self._node.training(gpus, 0, now()))
                self._on_sample(gpus)
            case StartDirectLease():
                return self._start(request)
            case EndDirectLease(id=lease_id):
                if lease_id not in self._leases:
                    return Denied(f"there is no lease {lease_id[:80]!r}; see /v1/harvest/leases")
                self._apply(self._node.release(lease_id, "released by its caller", now()))
                return self._leases[lease_id]
        leases = (
            tuple(self._leases.values()) if isinstance(request, GetOverview) and request.with_leases else ()
        )
        return Overview(tuple(self._node.shown(now())), leases, os.getpid())

    def _start(self, request: StartDirectLease) -> ControlReply:
        if not self._policy.serves(request.user):
            return Denied(
                f"this node does not run jobs of {request.user}; see auth_user, node.users and guest_users"
            )
        moment, key = now(), os.urandom(6).hex()
        launch = Launch(job_id=f"direct-{key}", attempt=1, user=request.user, command=request.command)
        grant = self._node.direct_grant(
            f"lease_{key}", launch, request.gpu_index, request.ttl_seconds, moment
        )
        if isinstance(grant, str):
            return Denied(grant)
        lease = self._leases[grant.lease_id] = DirectLease(
            id=grant.lease_id,
            gpu_index=self._node.indices(grant.gpus)[0],
            owner=request.owner,
            claimed_at=moment.wall,
            expires_at=moment.wall + grant.duration_seconds,
        )
        self._apply(self._node.begin(grant, moment))
        return lease
