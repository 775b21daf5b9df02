"""The node's routes. Each is a question to the executor, over its control socket."""

import asyncio
import socket
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from sublet.contracts import trainpulse
from sublet.contracts.base import encode
from sublet.contracts.control_api import (
    ControlReply,
    ControlRequest,
    DirectLease,
    EndDirectLease,
    GetOverview,
    Overview,
    StartDirectLease,
    TrainingSample,
)
from sublet.contracts.jobs import MAX_SUBMISSION_BYTES
from sublet.contracts.owner_api import Denied
from sublet.daemon import http
from sublet.daemon.http import Endpoint
from sublet.daemon.main import Context
from sublet.errors import Unreachable
from sublet.host import paths, tcp_listener, unix_sockets
from sublet_node_api import guest_check, training_samples

_R = TypeVar("_R", DirectLease, Overview)
_ANSWER_SECONDS = 2
_GAUGES = {
    "enabled": "Whether idle GPUs are being looked for",
    "idle_gpus": "GPUs that are idle and not leased",
    "harvestable_gpus": "GPUs that could be lent now",
    "leased_gpus": "GPUs that are lent",
}


def _shown(lease: DirectLease) -> trainpulse.Lease:
    times = {"claimed_at": http.timestamp(lease.claimed_at), "expires_at": http.timestamp(lease.expires_at)}
    return msgspec.convert(msgspec.structs.asdict(lease) | times, trainpulse.Lease)


class Routes:
    def __init__(self, context: Context) -> None:
        self._config = context.config
        self._token = context.config.token()
        host = socket.gethostname()
        self._names = {self._config.node.name, host, host.partition(".")[0], "localhost"}

    def endpoints(self) -> list[Endpoint]:
        sample, tp = dict[str, Any], trainpulse
        return [
            Endpoint("GET", "/v1/harvest/candidates", "Each GPU's idleness", self._candidates, tp.Candidates),
            Endpoint(
                "POST",
                "/v1/harvest/lease",
                "Run a command on an idle GPU",
                self._lease,
                tp.Lease,
                tp.LeaseRequest,
            ),
            Endpoint(
                "GET", "/v1/harvest/leases", "Direct leases, running and finished", self._leases, tp.Leases
            ),
            Endpoint(
                "POST",
                "/v1/harvest/release",
                "End a direct lease",
                self._release,
                tp.Lease,
                tp.ReleaseRequest,
            ),
            Endpoint(
                "POST",
                "/v1/training",
                "An owner is training",
                self._training,
                str,
                sample,
                status=202,
                unguarded=True,
            ),
            Endpoint(
                "POST",
                "/v1/framework",
                "An owner is at work",
                self._framework,
                tp.Accepted,
                sample,
                ("name",),
                202,
                True,
            ),
            Endpoint("GET", "/metrics", "The gauges, for Prometheus", self._prometheus),
            Endpoint("GET", "/v1/metrics", "The gauges, as JSON", self._metrics, tp.Metrics),
        ]

    async def _ask(self, request: ControlRequest, expected: type[_R], refusal: int = 409) -> _R:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                sock = unix_sockets.connect(self._config.node.directory, paths.CONTROL_SOCKET, timeout=0)
                reader, writer = await asyncio.open_unix_connection(sock=sock, limit=2**23)
                try:
                    writer.write(encode(request) + b"\n")
                    reply = msgspec.json.decode(await reader.readline(), type=ControlReply)
                finally:
                    writer.close()
        except (OSError, msgspec.DecodeError):
            raise Unreachable("the node's executor does not answer; try again in a moment") from None
        if isinstance(reply, Denied):
            raise HTTPException(refusal, reply.error)
        assert isinstance(reply, expected)
        return reply

    async def _candidates(self, *_: object) -> trainpulse.Candidates:
        return trainpulse.Candidates(
            True, trainpulse.candidates((await self._ask(GetOverview(), Overview)).gpus)
        )

    async def _lease(self, _: Request, asked: trainpulse.LeaseRequest) -> trainpulse.Lease:
        if not (self._token and self._config.harvest.allow_exec):
            raise HTTPException(403, "direct leases need both harvest.allow_exec and auth_token")
        request = StartDirectLease(
            self._config.auth_user, asked.command, asked.gpu_index, asked.owner or "", asked.ttl_seconds
        )
        if len(encode(request)) > MAX_SUBMISSION_BYTES:
            raise HTTPException(413, "the command is over 128 KiB; put large arguments in a file")
        return _shown(await self._ask(request, DirectLease))

    async def _leases(self, *_: object) -> trainpulse.Leases:
        return trainpulse.Leases(list(map(_shown, (await self._ask(GetOverview(True), Overview)).leases)))

    async def _release(self, _: Request, asked: trainpulse.ReleaseRequest) -> trainpulse.Lease:
        return _shown(await self._ask(EndDirectLease(asked.id), DirectLease, refusal=404))

    async def _from_an_owner(self, request: Request) -> bool:
        """A sample can only give GPUs back, so this machine's own programs need no token. A guest's is ignored."""
        host, port = request.client or ("", 0)
        has_token = bool(
            self._token and tcp_listener.bears(request.headers.get("authorization"), self._token)
        )
        relayed = "x-forwarded-for" in request.headers or "forwarded" in request.headers
        if not has_token and (relayed or http.from_a_browser(request) or not tcp_listener.is_loopback(host)):
            raise http.unauthorized()
        overview = await self._ask(GetOverview(), Overview)
        if not any(gpu.lease_id for gpu in overview.gpus):
            return True
        return not await asyncio.to_thread(
            guest_check.is_guest, host, port, request.scope["server"][1], overview.executor_pid
        )

    async def _training(self, request: Request, _: object) -> str:
        counts, sample = await self._from_an_owner(request), None
        try:
            sample = training_samples.parse(await http.read_body(request))
        finally:  # the signal is acted on before the body is judged
            if counts:
                await self._ask(TrainingSample(training_samples.gpus_named(sample, self._names)), Overview)
        if sample is None:
            raise HTTPException(400, "the body is not a JSON object; it was taken as a signal for every GPU")
        return "accepted"

    async def _framework(self, request: Request, body: object) -> trainpulse.Accepted:
        return trainpulse.Accepted(await self._training(request, body))

    async def _metrics(self, *_: object) -> trainpulse.Metrics:
        states = [gpu.state for gpu in (await self._ask(GetOverview(), Overview)).gpus]
        ready = states.count("harvestable")
        values = (1, ready + states.count("idle"), ready, states.count("leased"))
        tags = {"simulated": "true"} if self._config.node.simulate else {}
        names = (f"{self._config.metrics_namespace}_harvest_{name}" for name in _GAUGES)
        return trainpulse.Metrics(
            [trainpulse.Series(name, value, "gauge", tags) for name, value in zip(names, values, strict=True)]
        )

    async def _prometheus(self, *_: object) -> str:
        """With no labels, so that queries written for TrainPulse match."""
        return "".join(
            f"# HELP {it.metric} {text}\n# TYPE {it.metric} gauge\n{it.metric} {it.value}\n"
            for it, text in zip((await self._metrics()).series, _GAUGES.values(), strict=True)
        )


async def serve(context: Context) -> None:
    await http.serve(
        context, "Sublet node", "node.listen", context.config.node.listen, Routes(context).endpoints()
    )
