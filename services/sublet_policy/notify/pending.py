"""Sends pending notices, with retries. Each channel has its own task, and no limit waits for a notice."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from sublet.contracts.policies import Channel, Event, Notice, Violation
from sublet.errors import SubletError
from sublet.host.event_loop import in_thread, now
from sublet.notify import retries
from sublet_policy import telemetry
from sublet_policy.engine.evaluator import Evaluator
from sublet_policy.notify import message
from sublet_policy.notify.senders import Senders

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25

_Key = tuple[int, float, Event, Channel]  # it begins with the violation's id and start


class PendingNotices:
    """The sends in progress. They outlast a broker connection, so that losing it does not repeat a send."""

    def __init__(self, senders: Senders) -> None:
        self._senders = senders
        self._sends: dict[_Key, asyncio.Future[None]] = {}
        self._due_at: dict[_Key, float] = {}
        self._sending: set[Channel] = set()

    @property
    def busy(self) -> bool:
        return bool(self._sending)

    async def serve(
        self,
        channel: Channel,
        evaluator: Evaluator,
        committed: Callable[[], Awaitable[None]],
        stopping: asyncio.Event,
    ) -> None:
        self._sending.discard(channel)
        for key in {*self._sends, *self._due_at}:
            if key[0] not in evaluator.pending_notices:  # another leader has dealt with it
                self._sends.pop(key, None)
                self._due_at.pop(key, None)
        while True:
            for violation_id in list(evaluator.pending_notices):
                violation = evaluator.violations.get(violation_id)
                if violation and (notice := _next_notice(violation, channel)) and not stopping.is_set():
                    key = (violation.id, violation.start_s, notice.event, channel)
                    if self._due_at.get(key, 0) <= now().clock:
                        self._sending.add(channel)
                        await committed()  # the violation is stored, and this is still the leader
                        outcome = await self._try_sending(key, evaluator, notice)
                        evaluator.record_notice(violation.id, outcome)
                        await committed()
                        del self._sends[key]
                        self._sending.remove(channel)
            await asyncio.sleep(_POLL_SECONDS)

    async def _try_sending(self, key: _Key, evaluator: Evaluator, notice: Notice) -> Notice:
        violation = evaluator.violations[key[0]]
        policy = evaluator.policies.get(violation.policy)

        def send() -> None:
            self._senders.send(notice.channel, message.announce(violation, notice.event, policy))

        if key not in self._sends:
            self._sends[key] = in_thread(send)
        await asyncio.wait([self._sends[key]])
        self._due_at.pop(key, None)
        outcome = replace(notice, state="sent", tries=notice.tries + 1, error=None)
        if error := self._sends[key].exception():
            age = now().wall - (violation.start_s if notice.event == "started" else violation.end_s)
            give_up = retries.is_final(error, age)
            outcome = replace(outcome, state="failed" if give_up else "pending", error=str(error)[:300])
            if not give_up:
                self._due_at[key] = now().clock + retries.wait_seconds(outcome.tries)
            log.warning(
                "gave up on a notice" if give_up else "will send a notice again",
                extra={"violation": violation.id, "channel": notice.channel, "error": str(error)},
                exc_info=None if isinstance(error, SubletError) else error,
            )
        telemetry.NOTICES.labels(notice.channel, outcome.state).inc()
        return outcome


def _next_notice(violation: Violation, channel: Channel) -> Notice | None:
    """The channel's first pending notice, so that the notice of an end waits for that of the start."""
    return next((it for it in violation.notices if (it.channel, it.state) == (channel, "pending")), None)
