"""Defining, creating and reading the hub's streams. Only the hub account may use this."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import nats.errors
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import NotFoundError, ServiceUnavailableError

from sublet.bus.connection import Bus, call
from sublet.contracts import subjects
from sublet.contracts.usage import LIMITS_BUCKET
from sublet.errors import Unreachable

SUBMISSIONS = "SUBMISSIONS"
JOURNAL = "JOURNAL"
LOGS = "LOGS"
GPU_EVENTS = "GPU_EVENTS"
ROSTER = "ROSTER"
POLICY = "POLICY"
CHECKPOINT_BUCKET = "checkpoints"
CHECKPOINTS = f"OBJ_{CHECKPOINT_BUCKET}"
FILES = "FILES"
LIMITS = f"KV_{LIMITS_BUCKET}"
FLEET = f"KV_{subjects.FLEET_BUCKET}"

JOURNAL_SUBJECT = "journal"
ROSTER_SUBJECT = "roster"
POLICY_RECORDS = "policy.record"
BLOB_PREFIX = "blob"
STORE_SUBJECT = "store"
HELD_PREFIX = "held"
LOG_SUBJECTS = "log.*.*.*.*"
FLEET_SUBJECTS = f"$KV.{subjects.FLEET_BUCKET}.>"

_T = TypeVar("_T")

_FETCH_BYTES = 2**19
_API_SECONDS = 3
_ASK_AGAIN_SECONDS = 0.4
_ASK_TRIES = 25
_SUBMISSIONS_BYTES = 2**28
_NO_MESSAGE = 10037
_DAY = 86400


class Stored(NamedTuple):
    sequence: int
    subject: str
    data: bytes
    headers: Mapping[str, str]
    # By the broker's clock, in Unix seconds.
    stored_at: float


class Extent(NamedTuple):
    """What a stream holds: its first and last sequence numbers, and how much lies between them."""

    first: int = 0
    last: int = 0
    messages: int = 0
    size_bytes: int = 0

    @property
    def has_gaps(self) -> bool:
        return self.last > 0 and self.messages < self.last - self.first + 1


def _extent(info: api.StreamInfo) -> Extent:
    return Extent(info.state.first_seq, info.state.last_seq, info.state.messages, info.state.bytes)


def stored(message: Msg) -> Stored:
    meta = message.metadata
    return Stored(
        meta.sequence.stream, message.subject, message.data, message.headers or {}, meta.timestamp.timestamp()
    )


def _configs(log_bytes: int = -1, checkpoint_bytes: int = -1) -> dict[str | None, api.StreamConfig]:
    live_logs = api.RePublish(
        src=LOG_SUBJECTS, dest="out.{{wildcard(2)}}.log.{{wildcard(3)}}.{{wildcard(4)}}.{{wildcard(1)}}"
    )
    configs = [
        api.StreamConfig(
            name=SUBMISSIONS,
            subjects=[f"{subjects.SUBMIT}.*"],
            max_bytes=_SUBMISSIONS_BYTES,
            discard=api.DiscardPolicy.NEW,
        ),
        api.StreamConfig(name=JOURNAL, subjects=[JOURNAL_SUBJECT], discard=api.DiscardPolicy.NEW),
        api.StreamConfig(name=LOGS, subjects=[LOG_SUBJECTS], max_bytes=log_bytes, republish=live_logs),
        api.StreamConfig(name=GPU_EVENTS, subjects=["gpu.*.*"], max_age=30 * _DAY, max_bytes=2**28),
        api.StreamConfig(
            name=subjects.TRAINING_STREAM,
            subjects=["training.resumed.*"],
            max_age=_DAY,
            max_msgs_per_subject=1000,
            max_bytes=2**26,
        ),
        api.StreamConfig(
            name=LIMITS,
            subjects=[f"$KV.{LIMITS_BUCKET}.>"],
            max_msgs_per_subject=1,
            discard=api.DiscardPolicy.NEW,
            allow_direct=True,
        ),
        # A KV bucket, in memory: nodes write it again within seconds, and it is not worth an fsync.
        api.StreamConfig(
            name=FLEET,
            subjects=[FLEET_SUBJECTS],
            storage=api.StorageType.MEMORY,
            max_msgs_per_subject=1,
            max_age=60,
            discard=api.DiscardPolicy.NEW,
            allow_direct=True,
            allow_rollup_hdrs=False,  # or one node could wipe every key
        ),
        # The storage service limits its size.
        api.StreamConfig(
            name=FILES,
            subjects=[f"{BLOB_PREFIX}.>", STORE_SUBJECT, f"{HELD_PREFIX}.*"],
            max_msgs_per_subject=1,
            discard=api.DiscardPolicy.NEW,
            allow_direct=True,
        ),
        # An object store, for the checkpoints of nodes that run version 0.1.
        api.StreamConfig(
            name=CHECKPOINTS,
            subjects=[f"$O.{CHECKPOINT_BUCKET}.{kind}.>" for kind in "CM"],
            max_bytes=checkpoint_bytes,
            discard=api.DiscardPolicy.NEW,
            allow_rollup_hdrs=True,
        ),
        api.StreamConfig(name=ROSTER, subjects=[ROSTER_SUBJECT], max_msgs=1),
        api.StreamConfig(name=POLICY, subjects=[f"{POLICY_RECORDS}.>"], max_msgs_per_subject=1),
    ]
    return {config.name: config for config in configs}


def _reader_config(subject: str, after: int) -> api.ConsumerConfig:
    """A throwaway consumer, which delivers each message after this one once."""
    return api.ConsumerConfig(
        filter_subject=subject,
        deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
        opt_start_seq=after + 1,
        ack_policy=api.AckPolicy.NONE,
        mem_storage=True,
        num_replicas=1,
    )


async def _ask_repeatedly(bus: Bus, ask: Callable[[], Awaitable[_T]]) -> _T:
    """The first answer to a request that is safe to repeat.

    A cluster drops requests while it elects, and may put a new consumer on a server that has just died.
    Waiting out each such silence would make a failover several times as long.
    """
    if bus.replicas == 1:
        return await ask()
    tries: set[asyncio.Future[_T]] = set()
    try:
        for _ in range(_ASK_TRIES):
            tries.add(asyncio.ensure_future(ask()))
            done, tries = await asyncio.wait(
                tries, timeout=_ASK_AGAIN_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            for result in sorted(done, key=lambda it: it.exception() is not None):
                if not isinstance(result.exception(), TimeoutError | ServiceUnavailableError):
                    return result.result()
            await asyncio.sleep(_ASK_AGAIN_SECONDS if done else 0)
        raise TimeoutError
    finally:
        for spare in tries:
            spare.cancel()
            spare.add_done_callback(lambda it: it.cancelled() or it.exception())  # it may fail all the same


class Streams:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._js = bus.nats.jetstream(timeout=_API_SECONDS)

    async def create(self, log_bytes: int, update: bool = True) -> None:
        configs = _configs(log_bytes)
        wanted = (JOURNAL, LOGS, GPU_EVENTS, subjects.TRAINING_STREAM, LIMITS, FLEET)
        await asyncio.gather(*(self._ensure(configs[name], update) for name in wanted))

    async def create_checkpoints(self, most_bytes: int) -> None:
        await self._ensure(_configs(checkpoint_bytes=most_bytes)[CHECKPOINTS], update=True)

    async def ensure(self, stream: str) -> None:
        """Make the stream unless it exists. Where a setting limits its size, it has no limit until that is applied."""
        await self._ensure(_configs()[stream], update=False)

    async def open_submissions(self, last_id: int) -> None:
        """Have the stream take submissions, and number them after this one. Jobs' ids are its sequence numbers."""
        config = _configs()[SUBMISSIONS].evolve(num_replicas=self._bus.replicas)
        # A stream's own `first_seq` would be simpler, but 2.10 empties such a stream each time it starts.
        found = await self._ensure(config.evolve(subjects=["closed"]) if last_id else config, update=False)
        if found.state.last_seq < last_id:
            await self.drop_before(SUBMISSIONS, last_id + 1)
        if found.config.subjects != config.subjects or found.config.first_seq:
            with self._bus.translating():
                await self._js.update_stream(config)

    async def _ensure(self, config: api.StreamConfig, update: bool) -> api.StreamInfo:
        config = config.evolve(num_replicas=self._bus.replicas)
        with self._bus.translating():
            try:
                found = await _ask_repeatedly(self._bus, lambda: self._js.stream_info(config.name or ""))
            except NotFoundError:
                return await self._js.add_stream(config)
            if update and found.config.max_bytes != (config.max_bytes or -1):
                return await self._js.update_stream(config)
            return found

    async def extents(self) -> dict[str, Extent]:
        """The extent of every stream that is kept on disk."""
        with self._bus.translating():
            found = await self._js.streams_info()
        return {
            it.config.name or "": _extent(it) for it in found if it.config.storage == api.StorageType.FILE
        }

    async def are_replicated(self, names: Iterable[str]) -> bool:
        """Whether each of these streams that exists has a leader, and a follower that has all of it."""
        with self._bus.translating():
            for name in names:
                with suppress(NotFoundError):
                    cluster = (await _ask_repeatedly(self._bus, partial(self._js.stream_info, name))).cluster
                    if not (cluster and cluster.leader and any(it.current for it in cluster.replicas or ())):
                        return False
        return True

    async def last(self, stream: str, subject: str) -> tuple[int, bytes] | None:
        """The newest message's sequence number and body, from the stream's leader."""
        with self._bus.translating():
            try:
                message = await _ask_repeatedly(self._bus, lambda: self._js.get_last_msg(stream, subject))
            except NotFoundError as error:
                if error.err_code != _NO_MESSAGE:
                    raise
                return None
        return message.seq or 0, message.data or b""

    async def create_training_consumer(self, node: str) -> None:
        config = api.ConsumerConfig(
            durable_name=subjects.token(node),
            filter_subject=subjects.training_resumed(node),
            ack_policy=api.AckPolicy.ALL,
            ack_wait=2,
        )
        with self._bus.translating():
            await self._add_consumer(subjects.TRAINING_STREAM, config)

    async def _add_consumer(self, stream: str, config: api.ConsumerConfig) -> api.ConsumerInfo:
        try:
            return await self._js.add_consumer(stream, config)
        except (
            TypeError
        ):  # a broker that loses the consumer while making it sends an answer with nothing in it
            raise TimeoutError from None

    async def extent(self, stream: str) -> Extent:
        with self._bus.translating():
            return _extent(await self._js.stream_info(stream))

    async def last_sequence(self, stream: str) -> int:
        return (await self.extent(stream)).last

    async def drop_before(self, stream: str, sequence: int) -> None:
        if sequence > 1:  # the broker reads 0 as "everything"
            with self._bus.translating():
                await self._js.purge_stream(stream, seq=sequence)

    async def drop_subject(self, stream: str, subject: str) -> None:
        with self._bus.translating():
            await self._js.purge_stream(stream, subject=subject)

    async def read(self, stream: str, subject: str, after: int = 0) -> AsyncGenerator[Stored, None]:
        """What the stream holds now on a subject, oldest first. Close it if you stop early."""
        config = _reader_config(subject, after).evolve(inactive_threshold=30)
        with self._bus.translating():
            consumer = await _ask_repeatedly(self._bus, lambda: self._add_consumer(stream, config))
            puller = await self._js.pull_subscribe_bind(consumer.name, stream)
            try:
                left, delivered, batch, largest = consumer.num_pending or 0, 0, 4, 1
                while left:
                    for message in await puller.fetch(min(left, batch), timeout=_API_SECONDS):
                        delivered += 1
                        if message.metadata.sequence.consumer != delivered:
                            raise Unreachable(f"a message of {stream} was dropped on the way")
                        left = min(left - 1, message.metadata.num_pending)
                        largest = max(largest, len(message.data))
                        yield stored(message)
                    batch = max(1, min(batch * 4, 256, _FETCH_BYTES // largest))
            finally:
                with suppress(OSError, nats.errors.Error):
                    await puller.unsubscribe()
                    await self._bus.nats.publish(f"$JS.API.CONSUMER.DELETE.{stream}.{consumer.name}")

    async def follow(self, stream: str, subject: str, after: int, handler: Callable[[Stored], None]) -> None:
        """Call `handler` for each message after this one, in order and with no gap, until cancelled.

        Raises `Unreachable` if the broker loses its place, so that the session starts again.
        """
        delivered, heard = 0, True
        broken = asyncio.Event()

        async def deliver(message: Msg) -> None:
            nonlocal delivered, heard
            heard = True
            if not message.reply.startswith("$JS.ACK."):  # a heartbeat, or flow control
                headers = message.headers or {}
                if answer_to := message.reply or headers.get("Nats-Consumer-Stalled"):
                    await self._bus.nats.publish(answer_to)
                if int(headers.get("Nats-Last-Consumer", delivered)) != delivered:
                    broken.set()
            elif message.metadata.sequence.consumer == delivered + 1:
                delivered += 1
                call(handler, stored(message))
            else:
                broken.set()

        config = _reader_config(subject, after).evolve(flow_control=True, idle_heartbeat=1)
        with self._bus.translating():
            # Each try has a subject of its own. Only the one that is then listened to delivers.
            inbox = self._bus.nats.new_inbox
            made = await _ask_repeatedly(
                self._bus, lambda: self._add_consumer(stream, config.evolve(deliver_subject=inbox()))
            )
            await self._bus.nats.subscribe(made.config.deliver_subject or "", cb=deliver)
        while heard and not broken.is_set():
            heard = False
            with suppress(TimeoutError):
                await asyncio.wait_for(broken.wait(), 2.5)
        raise Unreachable(f"the broker stopped delivering {stream}")
