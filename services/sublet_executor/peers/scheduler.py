"""The executor's link to the scheduler, over the bus. No eviction waits for anything here."""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from sublet.bus.connection import Bus, Incoming, Refused
from sublet.bus.training_feed import follow_training
from sublet.config.schema import Config
from sublet.contracts import subjects
from sublet.contracts.base import DECODE_ERRORS, MAX_TEXT_CHARACTERS, encode
from sublet.contracts.gpus import HEARTBEAT_SECONDS, NeedlessEviction, TrainingResumed
from sublet.contracts.leases import (
    ExecutorStatus,
    Grant,
    Hello,
    LeaseCommand,
    LeaseEnded,
    LeaseEvent,
    Recorded,
    UnreadableGrant,
    decode_command,
)
from sublet.errors import SubletError, Unreachable
from sublet.host.event_loop import first_of, pause
from sublet.telemetry import tracing
from sublet_executor.guests.output import Output
from sublet_executor.peers.unrecorded_outcomes import UnrecordedOutcomes

log = logging.getLogger(__name__)

# How long the node takes no work after it failed to start some. This doubles with each failure in a row.
_FIRST_TROUBLE_SECONDS, _MOST_TROUBLE_SECONDS = 0.5, 10.0
_MOST_UNSENT_EVENTS = 1000


class Handlers(NamedTuple):
    status: Callable[[], ExecutorStatus]
    # Takes the trace position that came in the headers.
    command: Callable[[LeaseCommand | UnreadableGrant, str | None], None]
    # Takes the event's age in seconds.
    training: Callable[[tuple[int | str, ...], float], None]
    # Whether a lease's outcome still waits for its finishing steps.
    holds_outcome: Callable[[str], bool]
    # Training events wait in their stream until the node knows its GPUs.
    gpus_known: asyncio.Event


class SchedulerLink:
    """The executor's session on the bus, and the `LeaseSource` of jobs."""

    def __init__(self, config: Config, unrecorded: UnrecordedOutcomes, handlers: Handlers) -> None:
        self.bus: Bus | None = None
        # Where other nodes reach this one.
        self.address = config.node.address or "127.0.0.1"
        self._config = config
        self._node = config.node.name
        self._heard = False
        # Message ids are shared by the whole stream, so one that could be guessed could be taken first.
        self._salt = os.urandom(8).hex()
        self._unrecorded = unrecorded
        self._handlers = handlers
        self._trouble, self._trouble_until, self._trouble_seconds = "", 0.0, _FIRST_TROUBLE_SECONDS
        self._unsent = asyncio.Queue[LeaseEvent]()
        # The outputs that are not yet all stored, by lease, each with its subject.
        self._outputs: dict[str, tuple[str, Output]] = {}
        # The GPUs of each training sample that is not yet announced. An empty tuple means every GPU.
        self._samples: set[tuple[int | str, ...]] = set()
        self._sample_due = asyncio.Event()
        # Each with its message id.
        self._needless: deque[tuple[str, NeedlessEviction]] = deque(maxlen=_MOST_UNSENT_EVENTS)
        self._needless_due = asyncio.Event()
        self._status_due = asyncio.Event()
        self._output_due = asyncio.Event()

    def open_output(self, grant: Grant) -> Output:
        launch = grant.launch
        output = Output(launch.attempt, self._config.harvest.max_log_size, self._output_due.set)
        subject = subjects.log(self._node, launch.user, launch.job_id, launch.attempt)
        self._outputs[grant.lease_id] = subject, output
        return output

    def report(self, event: LeaseEvent) -> None:
        """Send an event, which the next status makes good if it is lost. An outcome is only kept, for `deliver`."""
        if isinstance(event, LeaseEnded):
            self._unrecorded.add(event)
        else:
            self._send(event)

    def deliver(self, outcome: LeaseEnded) -> None:
        """Send an outcome. It is sent again with each status until it is recorded."""
        if outcome.lease_id in self._unrecorded.outcomes:
            self._send(outcome)

    def start_failed(self, why: str) -> None:
        """Ask for no grants for a while, so that the node's trouble, such as a full disk, draws no job straight back."""
        if time.monotonic() >= self._trouble_until:
            log.warning("cannot start a guest", extra={"error": why})
            self._trouble = why[:MAX_TEXT_CHARACTERS]
            self._trouble_until = time.monotonic() + self._trouble_seconds
            asyncio.get_running_loop().call_later(self._trouble_seconds + 0.1, self.status_soon)
            self._trouble_seconds = min(2 * self._trouble_seconds, _MOST_TROUBLE_SECONDS)
            self.status_soon()

    def guest_started(self) -> None:
        self._trouble_seconds = _FIRST_TROUBLE_SECONDS

    def announce_sample(self, gpus: tuple[int | str, ...]) -> None:
        """Publish a training sample that the node has acted on, in one event with others of the same second."""
        if self.bus:
            self._samples.add(gpus)
            self._sample_due.set()

    def announce_needless(self, event: NeedlessEviction) -> None:
        self._needless.append((os.urandom(12).hex(), event))
        self._needless_due.set()

    def status_soon(self) -> None:
        self._status_due.set()

    async def session(self, bus: Bus) -> None:
        if self._config.harvest.allow_exec and not bus.authenticated:
            raise SubletError(
                f"harvest.allow_exec is refused: the broker at {bus.address} asks for no credentials, "
                "so anyone who can reach it could run commands here; turn on its authentication"
            )
        await bus.subscribe(subjects.lease_command(self._node), self._on_command)
        self.bus, self.address = bus, self._config.node.address or bus.own_address
        try:
            await first_of(
                self._send_heartbeats(),
                self._send_events(bus),
                self._store_output(bus),
                self._follow_training(bus),
                self._announce_samples(bus),
                self._store_needless(bus),
                self._expect_answers(bus),
            )
        finally:
            self.bus = None
            self._unsent = asyncio.Queue()
            self._samples.clear()
            self._sample_due.clear()

    def _send(self, event: LeaseEvent) -> None:
        if self.bus:
            self._unsent.put_nowait(event)

    def _on_command(self, message: Incoming) -> None:
        try:
            command = decode_command(message.data)
        except DECODE_ERRORS as error:
            log.warning("ignored a command", extra={"error": str(error)})
            return
        self._heard = True
        if isinstance(command, Recorded):
            self._unrecorded.recorded(command.lease_id)
        elif isinstance(command, Hello):
            self.status_soon()
        elif isinstance(command, UnreadableGrant):
            self.start_failed(command.detail)
        self._handlers.command(command, tracing.from_headers(message.headers))

    async def _follow_training(self, bus: Bus) -> None:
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
        while await self._sample_due.wait():
            self._sample_due.clear()
            gpus = set() if () in self._samples else {gpu for sample in self._samples for gpu in sample}
            self._samples.clear()
            event = TrainingResumed(tuple(sorted(gpus, key=str)), from_node=True)
            await bus.publish(subjects.training_resumed(self._node), encode(event))
            await asyncio.sleep(1)

    async def _store_needless(self, bus: Bus) -> None:
        while True:
            self._needless_due.clear()
            while self._needless:
                message_id, event = self._needless[0]
                with suppress(Refused):
                    await bus.store(
                        subjects.gpu_event("needless", self._node), encode(event), message_id=message_id
                    )
                self._needless.popleft()
            await self._needless_due.wait()

    async def _expect_answers(self, bus: Bus) -> None:
        """End the session if no status is answered. A broker in a cluster can lose track of a subscription."""
        while True:
            self._heard = False
            await asyncio.sleep(3 * HEARTBEAT_SECONDS)
            if bus.replicas > 1 and not self._heard:
                raise Unreachable(f"no scheduler answers through {bus.address}")

    async def _send_heartbeats(self) -> None:
        seconds = min(HEARTBEAT_SECONDS, self._config.harvest.max_lease_ttl / 4)
        while True:
            for outcome in self._unrecorded.outcomes.values():
                if not self._handlers.holds_outcome(outcome.lease_id):
                    self._send(outcome)
            trouble = self._trouble if time.monotonic() < self._trouble_until else None
            status = self._handlers.status()
            self._send(replace(status, trouble=trouble or status.trouble))
            await pause(self._status_due, seconds)

    async def _send_events(self, bus: Bus) -> None:
        while True:
            await bus.publish(subjects.lease_event(self._node), encode(await self._unsent.get()))

    async def _store_output(self, bus: Bus) -> None:
        """Store one chunk of each guest in turn, so that a flood does not hold up the others."""
        while True:
            self._output_due.clear()
            for lease_id, (subject, output) in list(self._outputs.items()):
                if chunk := output.next_chunk():
                    self._output_due.set()
                    message_id = f"{self._salt}.{lease_id}.{chunk.index}"
                    try:
                        await bus.store(subject, encode(chunk), message_id=message_id)
                    except Refused as error:
                        log.warning("output was dropped", extra={"lease_id": lease_id, "error": str(error)})
                    output.stored()
                if output.finished and output.next_chunk() is None:
                    del self._outputs[lease_id]
            await self._output_due.wait()
