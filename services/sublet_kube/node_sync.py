"""Keeps the Node's condition and taint in step with the sensor, and validates the node when it turns Ready."""

import asyncio
import logging
import math

from prometheus_client import Counter, Gauge

from sublet.client.local_sensor import ask, pulse_here
from sublet.config.schema import Config
from sublet.contracts.health_api import GetHealth, NodeHealth
from sublet.errors import SubletError, Unreachable
from sublet.host.event_loop import first_of, now, pause
from sublet_kube import node_status
from sublet_kube.kube_client import KubeClient, Retries
from sublet_kube.node_status import KubeNode

log = logging.getLogger(__name__)

_VALIDATIONS = Counter("sublet_kube_validations", "Validations of a node that turned Ready", ["outcome"])
_TAINTED = Gauge("sublet_kube_tainted", "Whether the Node has Sublet's taint")
_OVERRULED = Gauge(
    "sublet_kube_overruled_checks", "Checks that fail here, and on too many Nodes to taint for"
)

_ASK_AGAIN_SECONDS = 0.2
# Each failing node lists every Node. It then waits one poll per this many Nodes, which bounds the total load.
_NODES_PER_POLL = 5


class NodeSync:
    def __init__(self, api: KubeClient, config: Config) -> None:
        self._api = api
        self._config = config
        self._wake = asyncio.Event()
        self._node: KubeNode | None = None
        self._outdated = True
        self._heard_at = now().clock
        # The Ready period that is being validated, and the last one that was.
        self._validating: str | None = None
        self._done: str | None = None
        self._validation_wanted = asyncio.Event()
        self._overruled: frozenset[str] = frozenset()
        self._counted: frozenset[str] = frozenset()
        self._count_again_at = 0.0

    async def run(self) -> None:
        await first_of(self._api.follow_node(self._on_node), self._keep_in_step(), self._validate_on_demand())

    def _on_node(self, found: list[KubeNode]) -> None:
        """Have the Node read again. An event may be older than the reply to a write, so its content is not used."""
        if found != [self._node]:
            self._outdated = True
            self._wake.set()

    async def _keep_in_step(self) -> None:
        retries = Retries("update the Node")
        while True:
            try:
                await self._step()
            except Unreachable as error:
                self._outdated = True
                await retries.failed(error)
            else:
                retries.succeeded()
                await pause(self._wake, self._config.health.poll)

    async def _step(self) -> None:
        if self._outdated or self._node is None:
            self._outdated = False
            self._node = await self._api.node()
        node = self._node
        match node_status.action_on_ready(node, self._done, now().wall):
            case "adopt":
                self._done = node.ready_period
            case "validate" if not self._validating:
                self._validating = node.ready_period
        # Read these before asking the sensor. An answer from before a validation's end must not lift the taint.
        validating, done = bool(self._validating), self._done or node.validated
        health = await self._health()
        if health and health.checked:
            self._heard_at = now().clock
        if now().clock - self._heard_at >= self._config.kube.hold_limit:
            condition, tainted = node_status.without_sensor(node)
            await self._write_condition(condition)
            await self._write_taint(tainted, done)
        elif health:
            # Write the fault before counting other Nodes' faults. Then of many that fail at once, the later see it.
            await self._write_health(health, validating)
            await self._update_breaker(node_status.may_be_overruled(health))
            await self._write_health(health, validating)
            tainted = node_status.should_taint(self._node, health, validating, self._overruled)
            await self._write_taint(tainted, done)
        if validating and self._validating:
            self._validation_wanted.set()
        if self._node.ready_period != node.ready_period:  # the reply to a write showed a new Ready period
            self._wake.set()

    async def _health(self) -> NodeHealth | None:
        try:
            return await asyncio.to_thread(ask, self._config.node.directory, GetHealth())
        except SubletError as error:
            log.debug("no word from the sensor", extra={"error": str(error)})
            return None

    async def _write_health(self, health: NodeHealth, validating: bool) -> None:
        assert self._node
        await self._write_condition(node_status.condition(self._node, health, validating, self._overruled))

    async def _write_condition(self, condition: node_status.Condition) -> None:
        assert self._node
        if condition != self._node.condition:
            self._node = await self._api.set_condition(self._node, condition)
            fields = {"status": condition.status, "reason": condition.reason, "detail": condition.message}
            log.info("condition set", extra=fields)

    async def _write_taint(self, tainted: bool, validated: str | None) -> None:
        assert self._node
        was = self._node
        if (tainted, validated) != (was.tainted, was.validated):
            self._node = await self._api.set_taints(was, node_status.taints(was, tainted), validated)
        if tainted != was.tainted:
            log.info("taint set" if tainted else "taint cleared")
        _TAINTED.set(tainted)

    async def _update_breaker(self, checks: frozenset[str]) -> None:
        if not checks:
            self._overruled = frozenset()
        elif checks != self._counted or now().clock >= self._count_again_at:
            all_nodes, rules = await self._api.all_nodes(), self._config.health
            self._overruled = checks & node_status.overruled(all_nodes, rules.breaker_pct)
            self._count_again_at = now().clock + rules.poll * math.ceil(len(all_nodes) / _NODES_PER_POLL)
        self._counted = checks
        _OVERRULED.set(len(self._overruled))

    async def _validate_on_demand(self) -> None:
        while True:
            await self._validation_wanted.wait()
            log.info("validating", extra={"edge": self._validating})
            try:
                async with asyncio.timeout(self._config.kube.hold_limit):
                    outcome = await self._validate()
            except TimeoutError:
                outcome = "timed_out"
            log.info("validated", extra={"edge": self._validating, "outcome": outcome})
            _VALIDATIONS.labels(outcome).inc()
            self._done, self._validating = self._validating, None
            self._validation_wanted.clear()
            self._wake.set()

    async def _validate(self) -> str:
        """Have the sensor check the GPUs. What it finds reaches the Node as every other fault does."""
        while True:
            health = await self._health()
            if health and health.checked:
                if not health.pulses:
                    return "passive"
                try:
                    return (await pulse_here(self._config.node.directory)).outcome
                except SubletError as error:
                    log.warning("the pulse was cut short; asking again", extra={"error": str(error)})
            await asyncio.sleep(_ASK_AGAIN_SECONDS)
