"""The claims that the CUDA hold makes for owners' programs."""

import os
from binascii import crc32
from collections.abc import Callable

from sublet.contracts.base import MAX_TEXT_CHARACTERS, encode
from sublet.contracts.gpus import NeedlessEviction
from sublet.contracts.owner_api import ClaimWaiting, OwnerReply, TakeClaim
from sublet.host.event_loop import now
from sublet_executor.core import cuda_hold
from sublet_executor.core.claims import NodeClaim
from sublet_executor.core.cuda_hold import HoldRules, Opener
from sublet_executor.core.node import NodeState
from sublet_executor.peers.claim_table import ClaimHolder
from sublet_executor.peers.owners import Owners


class _HeldOpener:
    def __init__(self, number: int, send: Callable[[bytes], None]) -> None:
        self._number, self._send = number, send

    def tell(self, reply: OwnerReply) -> None:
        self._send(b"" if isinstance(reply, ClaimWaiting) else b"%d" % self._number)


def _claim_id(opener: Opener) -> str:
    """A process that executes another program starts CUDA again, and may then mean other GPUs."""
    return f"cuda{crc32(encode(opener.view)):x}p{opener.pid}t{opener.start_ticks}"


class HoldClaims:
    def __init__(
        self, only_named: bool, node: NodeState, owners: Owners, announce: Callable[[NeedlessEviction], None]
    ) -> None:
        self.nvml_starts_cuda = False
        self._only_named = only_named
        self._node = node
        self._owners = owners
        self._announce = announce
        # By id: each claim whose program has not been seen on a GPU, and when each of the others first was.
        self._unused: dict[str, tuple[str, NodeClaim]] = {}
        self._first_used_at: dict[str, float] = {}

    def hold(self, opener: Opener, send: Callable[[bytes], None]) -> None:
        """Claim an opener's GPUs if it is an owner's CUDA program. `send` takes lines for the hold process."""
        rules = HoldRules(
            only_named=self._only_named, executor_pid=os.getpid(), nvml_starts_cuda=self.nvml_starts_cuda
        )
        own = [it for it in self._node.claims.by_id.values() if it.signal == "claim"]
        pids, jobs = {it.pid for it in own}, {it.view.slurm_job for it in own if it.view.slurm_gpus}
        uid = opener.uid
        if uid is None or not (
            cuda_hold.needs_claim(opener, rules, pids, jobs) and self._owners.may_take(uid)
        ):
            send(b"%d" % opener.number)
            return
        claim_id, program = _claim_id(opener), opener.program[:64] or "a program"
        request = TakeClaim(id=claim_id, pid=opener.pid, view=opener.view, start_ticks=opener.start_ticks)
        self._owners.take(
            ClaimHolder(request, uid, opener.pid, now().wall, program=program),
            _HeldOpener(opener.number, send),
        )
        if claim_id not in self._first_used_at:
            self._unused[claim_id] = program, self._node.claims.by_id[claim_id]

    def tick(self) -> None:
        moment, claims = now(), self._owners.claims
        for claim_id, holder in list(claims.holders.items()):
            if holder.program:
                if used := self._node.used_by(holder.pid):
                    self._unused.pop(claim_id, None)
                    self._first_used_at.setdefault(claim_id, moment.clock)
                first = self._first_used_at.get(claim_id)
                uses_all = bool(used) and used >= self._node.claims.by_id[claim_id].selection.uuids
                if cuda_hold.is_over(moment.wall - holder.since, first and moment.clock - first, uses_all):
                    claims.end(claim_id)
        for claim_id in self._first_used_at.keys() - claims.holders.keys():
            del self._first_used_at[claim_id]
        for claim_id in self._unused.keys() - claims.holders.keys():
            program, claim = self._unused.pop(claim_id)
            if claim.evicted:
                self._announce(NeedlessEviction(program[:MAX_TEXT_CHARACTERS], claim.evicted, moment.wall))
