"""The pulses that the sensor asks for. Each is a lease, so an owner evicts it like any guest."""

import sys
from collections.abc import Callable

from sublet.contracts.jobs import OutputStream
from sublet.contracts.leases import LeaseEnded
from sublet.contracts.sensor_link import PulseEnded, StartPulse
from sublet.host.event_loop import now
from sublet_executor.core.lease import Effect
from sublet_executor.core.node import NodeState
from sublet_executor.guests.output import Output

_OUTPUT_BYTES = 2 * 2**20
_ERRORS_KEPT_BYTES = 2048


class Pulses:
    def __init__(
        self, node: NodeState, apply: Callable[[list[Effect]], None], answer: Callable[[PulseEnded], None]
    ) -> None:
        self._node = node
        self._apply = apply
        self._answer = answer
        self._printed: dict[str, dict[OutputStream, bytearray]] = {}

    def __contains__(self, lease_id: str) -> bool:
        return lease_id in self._printed

    def start(self, asked: StartPulse) -> None:
        grant = self._node.pulse_grant(asked, sys.executable, now())
        if isinstance(grant, str):
            self._answer(PulseEnded(lease_id=asked.lease_id, reason="refused", detail=grant))
        else:
            self._printed[grant.lease_id] = {
                "stdout": bytearray(),
                "stderr": bytearray(),
                "sublet": bytearray(),
            }
            self._apply(self._node.begin(grant, now()))

    def open_output(self, lease_id: str) -> Output:
        printed = self._printed[lease_id]
        return Output.kept_by(lambda chunk: printed[chunk.stream].extend(chunk.data), _OUTPUT_BYTES)

    def ended(self, outcome: LeaseEnded) -> None:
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
