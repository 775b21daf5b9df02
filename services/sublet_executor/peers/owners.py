"""The owners' sockets, on which claims and offers arrive: one in the node's folder, and one that is a marker.

Anyone on the node may connect. The kernel says who they are, and nothing here can run a command.
"""

import logging
import os
import resource
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import msgspec
from msgspec.structs import replace

from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.owner_api import (
    BreakClaim,
    ClaimReady,
    Claims,
    ClaimWaiting,
    Denied,
    EndClaim,
    ListClaims,
    MakeOffer,
    OwnerReply,
    OwnerRequest,
    TakeClaim,
)
from sublet.host import claim_reader, paths, processes
from sublet.host.event_loop import now
from sublet.host.line_socket import LineSocket
from sublet.host.unix_listener import FolderListener, Listener
from sublet.owner import markers
from sublet_executor.core.lease import Effect
from sublet_executor.core.node import NodeState
from sublet_executor.peers.claim_table import ClaimHolder, ClaimTable

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 256
_MAX_REQUESTS_PER_CONNECTION = 16
_MAX_CLAIMS_PER_USER = 1024
# A node that cannot look for claims starts no guest. If that lasts this long, it evicts those that it has.
_DOUBT_SECONDS = 1.0
# A guest is started only if this many are free, besides all that owners' connections may take.
_SPARE_DESCRIPTORS = 24

_decode = msgspec.json.Decoder(OwnerRequest).decode


def _most_connections() -> int:
    """Owners' connections get a quarter of the executor's descriptors at most."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, _MAX_CONNECTIONS)


def check_spare_descriptors() -> None:
    """Raise `OSError` if one more guest could leave the executor too few descriptors to hear owners."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit - len(os.listdir("/proc/self/fd")) < _most_connections() + _SPARE_DESCRIPTORS:
        raise OSError(
            f"too few of its {limit} file descriptors are free; raise the limit (ulimit -n, LimitNOFILE)"
        )


class Waiter(Protocol):
    """Whoever waits to hear that a claim is met."""

    def tell(self, reply: OwnerReply) -> None: ...


class _Peer:
    def __init__(self, sock: socket.socket, owners: "Owners") -> None:
        self.pid, self.uid = markers.peer(sock)
        # No process can enter or leave a keeper's tree, so this holds for as long as the connection.
        # It is None if that could not be found out.
        self.is_guest: bool | None = None
        with suppress(OSError):
            self.is_guest = owners.claims.is_guest(self.pid)
        self.requests = 0
        self.offered: frozenset[str] = frozenset()
        self.claim_ids: set[str] = set()
        self.link = LineSocket(
            sock,
            lambda line: owners.on_request(self, line),
            lambda: owners.on_hangup(self),
            claim_reader.MAX_REQUEST_BYTES,
        )

    def tell(self, reply: OwnerReply) -> None:
        self.link.send(encode(reply))


class Owners:
    def __init__(
        self,
        node_dir: str,
        gpus: str,
        node: NodeState,
        claims: ClaimTable,
        apply: Callable[[list[Effect]], None],
        notify: Callable[[], None],
    ) -> None:
        self.claims = claims
        self._node = node
        self._accounts = claims.accounts
        self._apply = apply
        self._notify = notify
        # Connections, the oldest first, and the claim that each waits for, if any.
        self._peers: dict[_Peer, None] = {}
        self._waiting: dict[Waiter, str] = {}
        self._doubt_since: float | None = None
        self.listener = FolderListener(node_dir, paths.OWNER_SOCKET, 0o666, self._on_connection)
        name = f"owners/{markers.key(node_dir)}/{gpus}/{os.urandom(8).hex()}"
        self._listeners = (self.listener, Listener(markers.take_name(name), self._on_connection))

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()

    def look_for_claims(self) -> str | None:
        """Take every claim that has been made so far. Returns why there may be one that was missed."""
        try:
            for listener in self._listeners:
                for _ in range(_MAX_CONNECTIONS):
                    if not listener.accept():
                        break
                else:
                    return "the node cannot look for claims: its owners' socket is flooded"
            for peer in [peer for peer in self._peers if not peer.requests]:
                peer.link.catch_up()
            self.claims.find_unannounced()
        except OSError as error:
            self._make_room()  # the limit on descriptors may have been lowered
            return f"the node cannot look for claims: {error}"
        return None

    def tick(self) -> None:
        if not (doubt := self.look_for_claims()):
            self._doubt_since = None
        elif self._doubt_since is None:
            self._doubt_since = time.monotonic()
            log.warning(doubt)
        elif time.monotonic() - self._doubt_since > _DOUBT_SECONDS:
            self._apply(self._node.evict_all(doubt, now()))
        self._end_released_claims()
        self.answer(with_progress=True)

    def answer(self, with_progress: bool = False) -> None:
        """Tell each waiting owner whose GPUs are back to go ahead."""
        for peer, claim_id in list(self._waiting.items()):
            claim = self._node.claims.by_id.get(claim_id)
            if claim is None:
                del self._waiting[peer]
                peer.tell(Denied("the claim was broken before its GPUs came back"))
            elif with_progress and (held := self._node.still_held(claim_id, now())):
                peer.tell(ClaimWaiting(tuple(held)))
            elif self._node.is_met(claim_id, now()):
                del self._waiting[peer]
                gpus = self._node.indices(claim.selection.uuids)
                peer.tell(ClaimReady(gpus, claim.evicted, claim.caution(self._node.gpus)))

    def may_take(self, uid: int) -> bool:
        """Whether this user may have one more claim."""
        held = sum(it.uid == uid for it in self.claims.holders.values())
        return self._accounts.may_claim(uid) and held < _MAX_CLAIMS_PER_USER

    def take(self, holder: ClaimHolder, waiter: Waiter) -> None:
        self._waiting[waiter] = holder.request.id
        self.claims.take(holder)
        self.answer()

    def on_request(self, peer: _Peer, line: bytes) -> None:
        peer.requests += 1
        if peer.requests > _MAX_REQUESTS_PER_CONNECTION:
            peer.tell(Denied(f"a connection takes {_MAX_REQUESTS_PER_CONNECTION} requests; open another"))
            self._cut_off(peer)
            return
        try:
            request = _decode(line)
        except DECODE_ERRORS as error:
            peer.tell(Denied(f"the node did not understand the request: {error}"))
            return
        match request:
            case TakeClaim():
                self._on_claim(peer, request)
            case EndClaim():
                if not self._refusal_to_end(peer, request.id):
                    self.claims.end(request.id)
            case MakeOffer():
                peer.tell(self._on_offer(peer, request))
            case ListClaims():
                self._refresh()
                peer.tell(Claims(tuple(map(self.claims.describe, self.claims.holders))))
            case BreakClaim():
                peer.tell(self._break(peer, request.id))

    def on_hangup(self, peer: _Peer) -> None:
        self._peers.pop(peer, None)
        self._waiting.pop(peer, None)
        if peer.offered:
            self._apply(self._node.offer_ended(peer.offered, now()))

    # Connections.

    def _on_connection(self, sock: socket.socket) -> None:
        peer = _Peer(sock, self)
        self._peers[peer] = None
        peer.link.catch_up()
        self._make_room()

    def _make_room(self) -> None:
        """Keep to the limit on connections. The user who has the most loses the one that matters least."""
        while len(self._peers) > _most_connections():
            uid = Counter(peer.uid for peer in self._peers).most_common(1)[0][0]
            theirs = [peer for peer in self._peers if peer.uid == uid]
            self._cut_off(min(theirs, key=lambda it: (it in self._waiting, bool(it.claim_ids or it.offered))))

    def _cut_off(self, peer: _Peer) -> None:
        """Close a connection. A claim that only it held goes on with its process, or else until it is broken."""
        for claim_id in peer.claim_ids & self.claims.holders.keys():
            holder = self.claims.holders[claim_id]
            with suppress(OSError):
                if not self.claims.is_held(claim_id):
                    pid = peer.pid or 1
                    holder.request = replace(holder.request, pid=pid, start_ticks=processes.start_ticks(pid))
        peer.link.close()
        self.on_hangup(peer)

    # Claims.

    def _refresh(self) -> None:
        with suppress(OSError):
            self.claims.find_unannounced()
        self._end_released_claims()

    def _end_released_claims(self) -> None:
        connected = set()
        for peer in [peer for peer in self._peers if peer.claim_ids and not peer.link.peer_has_left()]:
            with suppress(OSError):
                in_force = peer.claim_ids & self.claims.holders.keys()
                if not (peer in self._waiting or peer.offered) and all(map(self.claims.is_marked, in_force)):
                    self._cut_off(peer)  # the markers hold its claims
            connected |= peer.claim_ids
        for claim_id in self.claims.holders.keys() - connected:
            try:
                released = not self.claims.is_held(claim_id)
            except OSError:
                continue
            if released:
                self.claims.end(claim_id)

    def _on_claim(self, peer: _Peer, request: TakeClaim) -> None:
        known = self.claims.holders.get(request.id)
        is_anothers = known and known.uid not in (None, peer.uid) and peer.uid != 0
        if is_anothers or not claim_reader.is_id(request.id):
            peer.tell(Denied("a claim's id must be new, and made of letters and digits"))
        elif reply := self._reply_without_claim(peer, is_new=known is None):
            self.claims.ignore(request.id)
            peer.tell(reply)
        else:
            peer.claim_ids.add(request.id)
            self.take(ClaimHolder(request, peer.uid, peer.pid, now().wall), peer)

    def _reply_without_claim(self, peer: _Peer, is_new: bool) -> OwnerReply | None:
        if peer.is_guest:  # or a submitted trainer would evict itself for ever
            return ClaimReady(())
        if not self._accounts.may_claim(peer.uid):
            return Denied(f"UID {peer.uid} may not claim GPUs here; ask to be added to harvest.owners")
        if is_new and not self.may_take(peer.uid):
            return Denied(f"a user may hold {_MAX_CLAIMS_PER_USER} claims; end some, or claim once for all")
        return None

    def _refusal_to_end(self, peer: _Peer, claim_id: str) -> str | None:
        holder = self.claims.holders.get(claim_id)
        if holder is None:
            return f"there is no claim {claim_id!r}; see: sublet claims"
        if peer.is_guest is not False or not (peer.uid == holder.uid or self._accounts.is_admin(peer.uid)):
            return "only root, the user that Sublet runs as, or the claim's own user may break it"
        return None

    def _break(self, peer: _Peer, claim_id: str) -> OwnerReply:
        self._refresh()
        if refusal := self._refusal_to_end(peer, claim_id):
            return Denied(refusal)
        broken = self.claims.describe(claim_id)
        log.warning("claim broken", extra={"claim_id": claim_id, "by_uid": peer.uid})
        self.claims.end(claim_id)
        return Claims((broken,))

    # Offers.

    def _on_offer(self, peer: _Peer, request: MakeOffer) -> OwnerReply:
        if peer.is_guest is not False:
            return ClaimReady(())
        if not self._accounts.may_claim(peer.uid):
            return Denied(f"UID {peer.uid} is not in harvest.owners")
        try:
            ancestors = processes.ancestors(peer.pid)
        except OSError as error:
            return Denied(f"the node cannot tell whose claims to set aside: {error.strerror}")
        # The claim that a prolog made for the caller's own job is the caller's too.
        prologs = [
            claim.pid
            for claim in self._node.claims.by_id.values()
            if (claim.view.slurm_job, claim.view.slurm_job_uid) == (request.view.slurm_job, peer.uid)
        ]
        # PID 1 is everybody's ancestor, so a claim in its name, as for pods, is nobody's to set aside.
        # Nor is one whose process is not known.
        lineage = {peer.pid, *prologs, *ancestors} - {0, 1}
        uuids, doubt = self._node.select(request.view)
        if doubt:
            return Denied(f"cannot tell which GPUs are meant: {doubt.partition(': ')[2]}")
        offered = self._node.claims.offer(uuids, peer.uid, lineage, now().clock)
        peer.offered |= offered
        self._notify()
        return ClaimReady(self._node.indices(offered))
