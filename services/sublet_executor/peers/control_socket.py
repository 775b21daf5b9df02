"""The control socket, by which the node's HTTP API takes leases directly and passes on training samples,
and the warden asks who is on the node.

Only the node's own user can open it. A direct lease needs no broker, and is never renewed.
"""

import logging
import os
from collections.abc import Callable

from msgspec.structs import replace

from sublet.contracts.control_api import (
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
from sublet.contracts.leases import Grant, Launch, LeaseEnded
from sublet.contracts.owner_api import Denied
from sublet.daemon.rpc import Envelope, Router, as_denied
from sublet.host import paths
from sublet.host.event_loop import now
from sublet.host.unix_listener import FolderListener
from sublet_executor.core.lease import Effect
from sublet_executor.core.node import NodeState
from sublet_executor.guests.accounts import GuestAccounts
from sublet_executor.guests.output import Output
from sublet_executor.peers.owner_accounts import OwnerAccounts

log = logging.getLogger(__name__)

# A sender's samples that evict nobody are logged this often at most.
_LOG_SAMPLES_SECONDS = 60
_LEASES_KEPT = 200
_OUTPUT_KEPT_BYTES = 2048


class ControlSocket:
    """The routes of the control socket, and the `LeaseSource` of direct leases."""

    def __init__(
        self,
        node_dir: str,
        node: NodeState,
        accounts: GuestAccounts,
        owners: OwnerAccounts,
        apply: Callable[[list[Effect]], None],
        on_sample: Callable[[tuple[int | str, ...]], None],
        tenancy: Callable[[], Tenancy],
    ) -> None:
        self._node = node
        self._accounts = accounts
        self._owners = owners
        self._logged_at: dict[tuple[str, int | None, bool], float] = {}
        self._apply = apply
        self._on_sample = on_sample
        self._leases: dict[str, DirectLease] = {}
        routes = [
            GetTenancy.route(lambda *_: tenancy()),
            GetOverview.route(self._overview),
            TrainingSample.route(self._training),
            StartDirectLease.route(self._start),
            EndDirectLease.route(self._end),
        ]
        self.router = Router("the executor", routes, refusal=as_denied)
        self.listener = FolderListener(node_dir, paths.CONTROL_SOCKET, 0o600, self.router.serve_connection)

    def open_output(self, grant: Grant) -> Output:
        """Keep only the end of a lease's output, in its record, since there may be no broker to store it."""

        def keep(chunk: LogChunk) -> None:
            lease = self._leases[grant.lease_id]
            self._leases[lease.id] = replace(lease, output=(lease.output + chunk.text)[-_OUTPUT_KEPT_BYTES:])

        return Output.kept_by(keep, 2**62)

    def deliver(self, outcome: LeaseEnded) -> None:
        self._leases[outcome.lease_id] = replace(
            self._leases[outcome.lease_id],
            status=outcome.status,
            reason=outcome.reason,
            detail=outcome.detail,
            exit_code=outcome.exit_code,
        )
        for lease_id in [it.id for it in self._leases.values() if it.status != "running"][:-_LEASES_KEPT]:
            del self._leases[lease_id]

    def _overview(self, _: Envelope, request: GetOverview) -> Overview:
        leases = tuple(self._leases.values()) if request.with_leases else ()
        return Overview(tuple(self._node.shown(now())), leases, os.getpid())

    def _training(self, envelope: Envelope, sample: TrainingSample) -> Overview | Denied:
        owners, uid = self._owners, sample.uid
        if not (sample.has_token or owners.anyone_may_claim or (uid is not None and owners.may_claim(uid))):
            self._log_sample(sample, accepted=False, evicted=0)
            who = (
                "the sender hung up before it could be identified"
                if uid is None
                else f"UID {uid} is no owner here"
            )
            return Denied(f"{who}; ask to be added to harvest.owners, or send the node's token")
        effects = self._node.training(sample.gpus, 0, now())
        self._apply(effects)
        self._on_sample(sample.gpus)
        self._log_sample(sample, accepted=True, evicted=len(effects))
        return self._overview(envelope, GetOverview())

    def _log_sample(self, sample: TrainingSample, accepted: bool, evicted: int) -> None:
        clock, key = now().clock, (sample.host, sample.uid, accepted)
        self._logged_at = {it: at for it, at in self._logged_at.items() if at > clock - _LOG_SAMPLES_SECONDS}
        if evicted or key not in self._logged_at:
            self._logged_at[key] = clock
            user = None if sample.uid is None else self._owners.name(sample.uid)
            fields = {"from": sample.host, "uid": sample.uid, "user": user, "evicted": evicted}
            if accepted:
                log.info("took a training sample", extra=fields)
            else:
                log.warning("refused a training sample, whose sender is not in harvest.owners", extra=fields)

    def _end(self, _: Envelope, request: EndDirectLease) -> DirectLease | Denied:
        if request.id not in self._leases:
            return Denied(f"there is no lease {request.id[:80]!r}; see /v1/harvest/leases")
        self._apply(self._node.release(request.id, "released by its caller", now()))
        return self._leases[request.id]

    def _start(self, _: Envelope, request: StartDirectLease) -> DirectLease | Denied:
        if not self._accounts.serves(request.user):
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
        self._apply(self._node.begin(grant, "direct", moment))
        return lease
