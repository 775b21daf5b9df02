"""The owners' door: the socket on which claims arrive, and the lock files that keep them in force.

Anyone on the node may connect. The kernel says who they are, and nothing here can run a command.
"""

import asyncio
import logging
import socket
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from sublet import claimfiles, paths, procs, sockets
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.node import (
    BreakClaim,
    Claim,
    Claimant,
    ClaimReady,
    Claims,
    ClaimWaiting,
    Denied,
    ListClaims,
    MakeOffer,
    OwnerReply,
    OwnerRequest,
    TakeClaim,
)
from sublet.link import Link
from sublet.service import now
from sublet_executor.accounts import Accounts
from sublet_executor.lease import Effect
from sublet_executor.node import Node

log = logging.getLogger(__name__)

# So that one user cannot use up the descriptors that guests and other owners need.
_MAX_CONNECTIONS_PER_USER = 256

_decode = msgspec.json.Decoder(OwnerRequest).decode


class _Peer:
    def __init__(self, sock: socket.socket, owners: "Owners", is_guest: Callable[[int], bool]) -> None:
        self.pid, self.uid, _ = struct.unpack(
            "iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        # No process can enter or leave a keeper's tree, so this holds for as long as the connection.
        self.is_guest = is_guest(self.pid)
        self.offered: frozenset[str] = frozenset()
        self.link = Link(sock, lambda line: owners.on_request(self, line), lambda: owners.on_hangup(self))

    def tell(self, reply: OwnerReply) -> None:
        self.link.send(encode(reply))


class _Holder(NamedTuple):
    uid: int
    pid: int
    since: float
    # Set for a claim with no lock file, which lasts as long as this connection.
    peer: _Peer | None = None
    slurm_job: str | None = None


class Owners:
    def __init__(
        self,
        node_dir: str,
        node: Node,
        allowed: Sequence[str] | None,
        guest_uids: Collection[int],
        is_guest: Callable[[int], bool],
        apply: Callable[[list[Effect]], None],
    ) -> None:
        self._node_dir = node_dir
        self._node = node
        self._accounts = Accounts(allowed, self._rename)
        self._guest_uids = guest_uids
        self._is_guest = is_guest
        self._apply = apply
        self._holders: dict[str, _Holder] = {}
        # Files that are no claim: a guest's, a stranger's, a broken one, or one on its way out.
        self._ignored: set[str] = set()
        self._peers: set[_Peer] = set()
        self._waiting: dict[_Peer, str] = {}
        self._listener = sockets.listen(node_dir, paths.OWNER_SOCKET, 0o666)
        asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        self._listener.close()

    def claimants(self) -> tuple[Claimant, ...]:
        return tuple(Claimant(holder.uid, holder.pid) for holder in self._holders.values())

    def find_new_claims(self) -> None:
        """Claims count from the moment their file is locked, whether or not their owner got through."""
        names = claimfiles.names(self._node_dir)
        self._ignored &= names
        for claim_id in names - self._ignored - self._holders.keys():
            found = claimfiles.read(self._node_dir, claim_id)
            if found is None:
                self._discard(claim_id)
            elif self._accounts.may_claim(found.uid) and not self._could_be_a_guests(found):
                self._take(claim_id, found.request, _Holder(found.uid, found.request.pid, found.since))
            else:
                self._ignored.add(claim_id)

    def tick(self) -> None:
        self.find_new_claims()
        for claim_id, holder in list(self._holders.items()):
            if holder.peer is None and claimfiles.read(self._node_dir, claim_id) is None:
                self._end(claim_id)
        self.answer(with_progress=True)

    def answer(self, with_progress: bool = False) -> None:
        """Let go the owners whose GPUs are back."""
        for peer, claim_id in list(self._waiting.items()):
            hold = self._node.claims[claim_id]
            if with_progress and (held := self._node.still_held(claim_id, now())):
                peer.tell(ClaimWaiting(tuple(held)))
            elif self._node.is_met(claim_id, now()):
                del self._waiting[peer]
                peer.tell(
                    ClaimReady(
                        self._node.indices(hold.selection.uuids), hold.evicted, self._node.caution(hold)
                    )
                )

    def on_request(self, peer: _Peer, line: bytes) -> None:
        try:
            request = _decode(line)
        except DECODE_ERRORS as error:
            peer.tell(Denied(f"the node did not understand the request: {error}"))
            return
        match request:
            case TakeClaim():
                self._on_claim(peer, request)
            case MakeOffer():
                peer.tell(self._on_offer(peer, request))
            case ListClaims():
                self.tick()
                peer.tell(Claims(tuple(map(self._describe, self._holders))))
            case BreakClaim():
                peer.tell(self._break(peer, request.id))

    def on_hangup(self, peer: _Peer) -> None:
        self._peers.discard(peer)
        self._waiting.pop(peer, None)
        if peer.offered:
            self._apply(self._node.offer_ended(peer.offered, now()))
        for claim_id in [claim_id for claim_id, holder in self._holders.items() if holder.peer is peer]:
            self._end(claim_id)

    def _accept(self) -> None:
        with suppress(OSError):
            peer = _Peer(self._listener.accept()[0], self, self._is_guest)
            if sum(other.uid == peer.uid for other in self._peers) >= _MAX_CONNECTIONS_PER_USER:
                peer.link.close()
                return
            self._peers.add(peer)
            peer.link.catch_up()

    def _on_claim(self, peer: _Peer, request: TakeClaim) -> None:
        known = self._holders.get(request.id)
        if not claimfiles.is_id(request.id) or (known and known.uid != peer.uid and peer.uid != 0):
            peer.tell(Denied("a claim's id must be new, and made of letters and digits"))
        elif peer.is_guest:  # or a submitted trainer would evict itself for ever
            self._ignored.add(request.id)
            peer.tell(ClaimReady(()))
        elif not self._accounts.may_claim(peer.uid):
            peer.tell(Denied(f"UID {peer.uid} may not claim GPUs here; ask to be added to harvest.owners"))
        else:
            self._waiting[peer] = request.id
            if not known:
                holder = _Holder(peer.uid, peer.pid, now().wall, None if request.locked else peer)
                self._take(request.id, request, holder)
            self.answer()

    def _on_offer(self, peer: _Peer, request: MakeOffer) -> OwnerReply:
        if peer.is_guest:
            return ClaimReady(())
        if not self._accounts.may_claim(peer.uid):
            return Denied(f"UID {peer.uid} is not in harvest.owners")
        # The claim that a prolog made for the caller's own job is the caller's too.
        prologs = [
            hold.pid
            for hold in self._node.claims.values()
            if (hold.view.slurm_job, hold.view.slurm_job_uid) == (request.view.slurm_job, peer.uid)
        ]
        # PID 1 is everybody's ancestor, so a claim in its name, as for pods, is nobody's to set aside.
        lineage = {peer.pid, *prologs, *(pid for pid in procs.ancestors(peer.pid) if pid != 1)}
        offered = self._node.offer(request.view, peer.uid, lineage, now())
        if isinstance(offered, str):
            return Denied(offered)
        peer.offered |= offered
        self._apply([])
        return ClaimReady(self._node.indices(offered))

    def _could_be_a_guests(self, found: claimfiles.ClaimFile) -> bool:
        """A file's PID is only its own word. From an account that guests run under, it must be borne out."""
        pid = found.request.pid
        return self._is_guest(pid) or (found.uid in self._guest_uids and procs.uid(pid) != found.uid)

    def _take(self, claim_id: str, request: TakeClaim, holder: _Holder) -> None:
        view = request.view
        if view.slurm_job_uid is not None and self._accounts.is_admin(holder.uid):
            holder = holder._replace(slurm_job=view.slurm_job)
        self._holders[claim_id] = holder
        self._apply(self._node.claim(claim_id, self._who(holder), view, now(), holder.pid))
        fields = {"claim_id": claim_id, "uid": holder.uid, "pid": holder.pid}
        self._log_later("claim taken", fields)

    def _break(self, peer: _Peer, claim_id: str) -> OwnerReply:
        self.tick()
        holder = self._holders.get(claim_id)
        if holder is None:
            return Denied(f"there is no claim {claim_id!r}; see: sublet claims")
        if peer.is_guest or not (peer.uid == holder.uid or self._accounts.is_admin(peer.uid)):
            return Denied("only root, the user that Sublet runs as, or the claim's own user may break it")
        broken = self._describe(claim_id)
        log.warning("claim broken", extra={"claim_id": claim_id, "by_uid": peer.uid})
        self._end(claim_id)
        return Claims((broken,))

    def _end(self, claim_id: str) -> None:
        del self._holders[claim_id]
        for peer in [peer for peer, awaited in self._waiting.items() if awaited == claim_id]:
            del self._waiting[peer]
            peer.tell(Denied("the claim was broken before its GPUs came back"))
        self._discard(claim_id)
        self._node.claim_ended(claim_id, now())
        self._apply([])
        self._log_later("claim ended", {"claim_id": claim_id})

    def _log_later(self, message: str, fields: Mapping[str, object]) -> None:
        """Writing a line wakes a thread, which would compete with the hand-back."""
        asyncio.get_running_loop().call_later(0.02, lambda: log.info(message, extra=fields))

    def _discard(self, claim_id: str) -> None:
        self._ignored.add(claim_id)
        claimfiles.remove_later(self._node_dir, claim_id)

    def _describe(self, claim_id: str) -> Claim:
        holder = self._holders[claim_id]
        gpus = self._node.indices(self._node.claims[claim_id].selection.uuids)
        return Claim(
            id=claim_id, user=self._accounts.name(holder.uid), pid=holder.pid, gpus=gpus, since=holder.since
        )

    def _who(self, holder: _Holder) -> str:
        if holder.slurm_job:
            return f"Slurm job {holder.slurm_job[:20]}"
        return f"{self._accounts.name(holder.uid)} (PID {holder.pid})"

    def _rename(self) -> None:
        for claim_id, holder in self._holders.items():
            self._node.claims[claim_id].who = self._who(holder)
        self._apply([])
