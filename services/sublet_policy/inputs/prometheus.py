"""Runs policies' queries on Prometheus. Each has its own task, so one that fails or hangs delays no other."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from sublet.config.schema import Policies
from sublet.contracts.base import DECODE_ERRORS
from sublet.contracts.policies import Policy
from sublet.errors import SubletError, Unreachable
from sublet.host.event_loop import in_thread, now
from sublet.notify import http_client
from sublet_policy import telemetry
from sublet_policy.engine.evaluator import Evaluator, Row

log = logging.getLogger(__name__)

_FORM = "application/x-www-form-urlencoded"


class _Series(Struct):
    metric: dict[str, str]
    value: tuple[float, str]


class _Reply(Struct):
    status: str
    data: dict[str, Any] = {}
    error: str = ""
    warnings: list[str] = []


class Prometheus:
    def __init__(self, settings: Policies) -> None:
        self._settings = settings
        self._tls = http_client.tls_context(settings.ca_file)
        self._token()  # a bad file stops the service at its start

    async def serve(self, evaluator: Evaluator, changed: Callable[[], None]) -> None:
        running: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                running = {name: task for name, task in running.items() if not task.done()}
                for policy in evaluator.policies.values():
                    if policy.query and policy.name not in running:
                        running[policy.name] = group.create_task(self._evaluate(evaluator, policy, changed))
                await asyncio.sleep(self._settings.query_interval)

    async def _evaluate(self, evaluator: Evaluator, policy: Policy, changed: Callable[[], None]) -> None:
        try:
            rows = await in_thread(partial(self._query, policy.query or ""))
        except SubletError as error:
            telemetry.QUERY_FAILURES.labels(policy.name).inc()
            problem = f"its query failed: {error}"[:400]
            if (
                evaluator.failures.get(policy.name) != problem
                and evaluator.policies.get(policy.name) == policy
            ):
                log.warning("a query failed", extra={"policy": policy.name, "error": str(error)})
                evaluator.failures[policy.name] = problem
        else:
            evaluator.observe_query(policy, rows, now().wall)
            changed()

    def _token(self) -> str | None:
        return http_client.read_secret("policy.prometheus_token_file", self._settings.prometheus_token_file)

    def _query(self, query: str) -> list[Row]:
        if not self._settings.prometheus:
            raise SubletError("there is no Prometheus to ask; set policy.prometheus")
        url = f"{self._settings.prometheus.rstrip('/')}/api/v1/query"
        body = urlencode({"query": query}).encode()
        try:
            status, data = http_client.post(url, body, _FORM, self._token(), self._tls)
        except Unreachable as error:
            raise SubletError(f"Prometheus does not answer ({error}); check policy.prometheus") from None
        try:
            reply = msgspec.json.decode(data, type=_Reply)
            if reply.status != "success" or reply.warnings:  # a warning means that some data was missing
                raise SubletError(reply.error or "; ".join(reply.warnings))
            if (kind := reply.data.get("resultType")) != "vector":
                raise SubletError(f"it gives a {kind}; write one that gives a series for each host and user")
            series = msgspec.convert(reply.data.get("result"), list[_Series])
            return [Row(it.metric, float(it.value[1])) for it in series]
        except (*DECODE_ERRORS, ValueError):
            raise SubletError(
                f"the answer (HTTP {status}) is not a query's; check policy.prometheus and its token"
            ) from None
