"""The executor on the bus. Nothing here is on the path of an eviction, and nothing there waits for it."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from sublet.bus.connection import Bus, Incoming, Refused
from sublet.bus.training_feed import follow_training
from sublet.contracts import subjects
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.gpus import HEARTBEAT_SECONDS, TrainingResumed
from sublet.contracts.leases import (
    ExecutorStatus,
    Grant,
    Hello,
    LeaseCommand,
    LeaseEnded,
    LeaseEvent,
    Recorded,
)
from sublet.errors import SubletError, Unreachable
from sublet.host.event_loop import first_of, pause
from sublet.telemetry import tracing
from sublet_executor.guests.output import Output
from sublet_executor.peers.unrecorded_outcomes import UnrecordedOutcomes

log = logging.getLogger(__name__)

_decode_command = msgspec.json.Decoder(LeaseCommand).decode


class Handlers(NamedTuple):
    status: Callable[[], ExecutorStatus]
    # With the trace position that came in the headers.
    command: Callable[[LeaseCommand, str | None], None]
    # With the event's age in seconds.
    training: Callable[[tuple[int | str, ...], float], None]
    # Training events wait in their stream until the node knows its GPUs.
    gpus_known: asyncio.Event


class SchedulerLink:
    def __init__(
        self,
        node: str,
        unrecorded: UnrecordedOutcomes,
        handlers: Handlers,
        heartbeat_seconds: float,
        lending: bool,
    ) -> None:
        self.bus: Bus | None = None
        self.address = "127.0.0.1"
        # Leases whose outcomes wait for their checkpoints.
        self.saving: set[str] = set()
        self._heard = False
        self._node = node
        # Message ids are shared by the whole stream, so one that could be guessed could be taken first.
        self._salt = os.urandom(8).hex()
        self._unrecorded = unrecorded
        self._handlers = handlers
        self._heartbeat_seconds = heartbeat_seconds
        self._lending = lending
        self._unsent: deque[LeaseEvent] = deque()
        self._outputs: dict[str, tuple[str, Output]] = {}
        # Empty is every GPU, and None is no sample.
        self._sampled: set[int | str] | None = None
        self._sample_due = asyncio.Event()
        self._events_due = asyncio.Event()
        self._status_due = asyncio.Event()
        self._output_due = asyncio.Event()

    @property
    def connected(self) -> bool:
        return self.bus is not None

    def saved(self, lease_id: str) -> None:
        self.saving.discard(lease_id)
        if outcome := self._unrecorded.outcomes.get(lease_id):
            self.send(outcome)

    def open_output(self, grant: Grant, cap_bytes: int) -> Output:
        launch = grant.launch
        output = Output(launch.attempt, cap_bytes, self._output_due.set)
        self._outputs[grant.lease_id] = (
            subjects.log(self._node, launch.user, launch.job_id, launch.attempt),
            output,
        )
        return output

    def send(self, event: LeaseEvent) -> None:
        """An outcome is sent until it is recorded. Anything else is made good by the next status."""
        if isinstance(event, LeaseEnded):
            self._unrecorded.add(event)
            if event.lease_id in self._outputs or event.lease_id in self.saving:
                return  # it follows the output, so whoever sees the outcome can read the whole log
        if self.connected:
            self._unsent.append(event)
            self._events_due.set()

    def pass_on(self, gpus: tuple[int | str, ...]) -> None:
        """Have a training sample that the node has acted on become an event, with others of the same second."""
        self._sampled = set(gpus) | (self._sampled or set()) if gpus and self._sampled != set() else set()
        self._sample_due.set()

    def status_soon(self) -> None:
        self._status_due.set()

    async def session(self, bus: Bus) -> None:
        if self._lending and not bus.authenticated:
            raise SubletError(
                f"harvest.allow_exec is refused: the broker at {bus.address} asks for no credentials, "
                "so anyone who can reach it could run commands here; turn on its authentication"
            )
        await bus.subscribe(subjects.lease_command(self._node), self._on_command)
        self.bus, self.address = bus, bus.own_address
        try:
            await first_of(
                self._beat(),
                self._send_events(bus),
                self._store_output(bus),
                self._hear_owners(bus),
                self._announce_samples(bus),
                self._doubt_silence(bus),
            )
        finally:
            self.bus = None
            self._unsent.clear()

    def _on_command(self, message: Incoming) -> None:
        try:
            command = _decode_command(message.data)
        except DECODE_ERRORS as error:
            log.warning("ignored a command", extra={"error": str(error)})
            return
        self._heard = True
        if isinstance(command, Recorded):
            self._unrecorded.recorded(command.lease_id)
        elif isinstance(command, Hello):
            self.status_soon()
        self._handlers.command(command, tracing.from_headers(message.headers))

    async def _hear_owners(self, bus: Bus) -> None:
        def on_event(body: bytes, age_seconds: float) -> None:
            try:
                event = msgspec.json.decode(body, type=TrainingResumed)
            except DECODE_ERRORS:  # a signal with a bad body is still a signal
                event = TrainingResumed()
            if not event.from_node:
                self._handlers.training(event.gpus, age_seconds)

        await self._handlers.gpus_known.wait()
        await follow_training(bus, self._node, on_event)

    async def _announce_samples(self, bus: Bus) -> None:
        self._sampled = None
        self._sample_due.clear()
        while await self._sample_due.wait():
            self._sample_due.clear()
            event, self._sampled = (
                TrainingResumed(tuple(sorted(self._sampled or (), key=str)), from_node=True),
                None,
            )
            await bus.publish(subjects.training_resumed(self._node), encode(event))
            await asyncio.sleep(1)

    async def _doubt_silence(self, bus: Bus) -> None:
        """The scheduler answers every status. Brokers in a cluster can lose track of a subscription, so try another."""
        while True:
            self._heard = False
            await asyncio.sleep(3 * HEARTBEAT_SECONDS)
            if bus.replicas > 1 and not self._heard:
                raise Unreachable(f"no scheduler answers through {bus.address}")

    async def _beat(self) -> None:
        while True:
            for outcome in list(self._unrecorded.outcomes.values()):
                self.send(outcome)
            self.send(self._handlers.status())
            await pause(self._status_due, self._heartbeat_seconds)

    async def _send_events(self, bus: Bus) -> None:
        subject = subjects.lease_event(self._node)
        while True:
            await self._events_due.wait()
            self._events_due.clear()
            while self._unsent:
                await bus.publish(subject, encode(self._unsent.popleft()))

    async def _store_output(self, bus: Bus) -> None:
        """One chunk of each guest in turn, so that a flood does not hold up the others."""
        while True:
            self._output_due.clear()
            for lease_id, (subject, output) in list(self._outputs.items()):
                if chunk := output.next_chunk():
                    self._output_due.set()
                    try:
                        await bus.store(
                            subject, encode(chunk), message_id=f"{self._salt}.{lease_id}.{chunk.index}"
                        )
                    except Refused as error:
                        log.warning("output was dropped", extra={"lease_id": lease_id, "error": str(error)})
                    output.stored()
                if output.finished and output.next_chunk() is None:
                    del self._outputs[lease_id]
                    if outcome := self._unrecorded.outcomes.get(lease_id):
                        self.send(outcome)
            await self._output_due.wait()
