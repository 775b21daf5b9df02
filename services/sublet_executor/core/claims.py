"""What owners have said about a node's GPUs: their claims, their offers, and when each GPU was last theirs."""

import math
from collections.abc import Collection, Iterable

from msgspec import Struct

from sublet.contracts.gpus import Gpu
from sublet.contracts.leases import OwnerSignal
from sublet.contracts.owner_api import DeviceView
from sublet.contracts.sensor_link import Offered
from sublet_executor.core.devices import Selection


class NodeClaim(Struct):
    who: str
    view: DeviceView
    pid: int
    signal: OwnerSignal = "claim"
    selection: Selection = Selection(frozenset())
    evicted: int = 0
    # GPUs that the claim's own process is lending for now.
    lent: frozenset[str] = frozenset()

    @property
    def uuids(self) -> frozenset[str]:
        return self.selection.uuids - self.lent

    def caution(self, gpus: Iterable[Gpu]) -> str | None:
        """Say what an owner should know before starting on the claimed GPUs."""
        unfit = (
            f"GPU {gpu.index} is quarantined ({fault.text})"
            for gpu in gpus
            if (fault := gpu.health.quarantine) and gpu.uuid in self.selection.uuids
        )
        return "; ".join(filter(None, (self.selection.doubt, *unfit))) or None


class NodeClaims:
    """The claims and offers in force. A change that may evict a guest is made through `NodeState`."""

    def __init__(self) -> None:
        self.by_id: dict[str, NodeClaim] = {}
        self.offered: dict[str, Offered] = {}
        self.owner_seen_at: dict[str, float] = {}

    def claimed(self) -> dict[str, str]:
        """Map the UUID of each claimed GPU to the reason to show."""
        return {uuid: f"claimed by {it.who}" for it in self.by_id.values() for uuid in it.uuids}

    def rename(self, claim_id: str, who: str) -> None:
        self.by_id[claim_id].who = who

    def end(self, claim_id: str, clock: float) -> None:
        if claim := self.by_id.pop(claim_id, None):
            self.saw_owner(claim.uuids, clock)

    def offer(self, uuids: frozenset[str], uid: int, pids: Collection[int], clock: float) -> frozenset[str]:
        """Lend GPUs for a pause, setting aside these processes' claims. Returns the GPUs that are newly offered."""
        uuids -= self.offered.keys()
        own = [claim for claim in self.by_id.values() if claim.pid in pids]
        # The CUDA hold only guesses which GPUs a program means, so its claim does not show that they are the caller's.
        stated = {uuid for claim in own if claim.signal == "claim" for uuid in claim.uuids}
        for uuid in uuids:
            self.offered[uuid] = Offered(uid, clock, uuid in stated)
        for claim in own:
            claim.lent |= uuids
        return uuids

    def end_offer(self, uuids: frozenset[str], clock: float) -> None:
        self.saw_owner(uuids, clock)
        for uuid in uuids:
            del self.offered[uuid]
        for claim in self.by_id.values():
            claim.lent -= uuids

    def saw_owner(self, uuids: Iterable[str], clock: float) -> None:
        for uuid in uuids:
            self.owner_seen_at[uuid] = max(clock, self.last_seen(uuid))

    def last_seen(self, uuid: str) -> float:
        return self.owner_seen_at.get(uuid, -math.inf)
