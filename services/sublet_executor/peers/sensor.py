"""The executor's link to its sensor. Readings and requests for pulses come in; what holds each GPU goes out.

A pulse is a lease, so an owner evicts it like any guest.
"""

import socket
import sys
from collections import defaultdict
from collections.abc import Callable

import msgspec

from sublet.contracts.base import encode
from sublet.contracts.gpus import HoldCoverage
from sublet.contracts.jobs import OutputStream
from sublet.contracts.leases import Grant, LeaseEnded
from sublet.contracts.sensor_link import FromSensor, Guest, Holds, PulseEnded, Reading, StartPulse
from sublet.host import paths
from sublet.host.event_loop import now
from sublet.host.line_socket import LineSocket
from sublet.host.unix_listener import FolderListener
from sublet_executor.core.lease import Effect, Lease
from sublet_executor.core.node import NodeState
from sublet_executor.guests.keeper_handle import KeeperHandle
from sublet_executor.guests.output import Output

_OUTPUT_BYTES = 2 * 2**20
_ERRORS_KEPT_BYTES = 2048

_decode = msgspec.json.Decoder(FromSensor).decode


class SensorLink:
    """The sensor's socket, and the `LeaseSource` of pulses."""

    def __init__(
        self,
        node_dir: str,
        node: NodeState,
        apply: Callable[[list[Effect]], None],
        keeper_of: Callable[[str], KeeperHandle | None],
        on_gpus_changed: Callable[[], None],
    ) -> None:
        self._node = node
        self._apply = apply
        self._keeper_of = keeper_of
        self._on_gpus_changed = on_gpus_changed
        self._link: LineSocket | None = None
        self._told: Holds | None = None
        self._cuda_hold: HoldCoverage | None = None
        self._printed: dict[str, dict[OutputStream, bytearray]] = {}
        self.listener = FolderListener(node_dir, paths.SENSOR_SOCKET, 0o600, self._on_connection)

    def catch_up(self) -> None:
        if self._link:
            self._link.catch_up()

    def show_coverage(self, coverage: HoldCoverage) -> None:
        self._cuda_hold = coverage
        self.tell()

    def tell(self) -> None:
        """Send all that holds a GPU, if that has changed."""
        node = self._node
        holds = Holds(
            guests=tuple(map(self._describe, node.leases.values())),
            claimed=node.withheld | node.claims.claimed(),
            owner_seen_at=dict(node.claims.owner_seen_at),
            offered=dict(node.claims.offered),
            drains=node.drains,
            overruled=node.overruled,
            cuda_hold=self._cuda_hold,
        )
        if self._link and holds != self._told:
            self._link.send(encode(holds))
            self._told = holds

    def open_output(self, grant: Grant) -> Output:
        printed = self._printed[grant.lease_id] = defaultdict(bytearray)
        return Output.kept_by(lambda chunk: printed[chunk.stream].extend(chunk.data), _OUTPUT_BYTES)

    def deliver(self, outcome: LeaseEnded) -> None:
        printed = self._printed.pop(outcome.lease_id)
        ended = PulseEnded(
            lease_id=outcome.lease_id,
            reason=outcome.reason,
            detail=outcome.detail,
            exit_code=outcome.exit_code,
            output=printed["stdout"].decode(errors="replace"),
            errors=printed["stderr"][-_ERRORS_KEPT_BYTES:].decode(errors="replace"),
        )
        self._answer(ended)

    def _on_connection(self, sock: socket.socket) -> None:
        if self._link:
            self._link.close()
        self._link, self._told = LineSocket(sock, self._on_line, self._on_lost), None
        self.tell()

    def _on_lost(self) -> None:
        self._link = None
        self._apply(self._node.sensor_lost(now()))

    def _on_line(self, line: bytes) -> None:
        node = self._node
        match _decode(line):
            case Reading() as reading:
                changed = node.changes_gpus(reading)
                self._apply(node.reading(reading, now()))
                if changed:
                    self._on_gpus_changed()
            case StartPulse() as asked:
                grant = node.pulse_grant(asked, sys.executable, now())
                if isinstance(grant, str):
                    self._answer(PulseEnded(lease_id=asked.lease_id, reason="refused", detail=grant))
                else:
                    self._apply(node.begin(grant, "pulse", now()))

    def _answer(self, ended: PulseEnded) -> None:
        self.tell()
        if self._link:
            self._link.send(encode(ended))

    def _describe(self, lease: Lease) -> Guest:
        keeper = self._keeper_of(lease.id)
        return Guest(
            lease_id=lease.id,
            job_id=lease.grant.launch.job_id,
            gpus=tuple(lease.held),
            phase=lease.phase_name,
            stuck=lease.stuck,
            pulse=lease.kind == "pulse",
            failed=lease.awaits_blame,
            keeper_pid=keeper.pid if keeper else None,
            pid=keeper.guest_pid if keeper else None,
        )
