"""The node's HTTP routes. Each sends a request to the executor, over its control socket."""

import asyncio
import socket
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import Request

from sublet.contracts import rpc, trainpulse
from sublet.contracts.base import encode
from sublet.contracts.control_api import (
    DirectLease,
    EndDirectLease,
    GetOverview,
    StartDirectLease,
    TrainingSample,
)
from sublet.contracts.jobs import MAX_SUBMISSION_BYTES
from sublet.daemon import http
from sublet.daemon.http import Endpoint
from sublet.daemon.main import Context
from sublet.errors import Unreachable
from sublet.host import paths, tcp_listener, unix_sockets
from sublet_node_api import local_sender, training_samples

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
        tp, get, post = trainpulse, partial(Endpoint, "GET"), partial(Endpoint, "POST")
        signal = partial(post, body=dict[str, Any], status=202, unguarded=True)
        return [
            get("/v1/harvest/candidates", "Each GPU's idleness", self._candidates, tp.Candidates),
            post("/v1/harvest/lease", "Run a command on an idle GPU", self._lease, tp.Lease, tp.LeaseRequest),
            get("/v1/harvest/leases", "Direct leases, running and finished", self._leases, tp.Leases),
            post("/v1/harvest/release", "End a direct lease", self._release, tp.Lease, tp.ReleaseRequest),
            signal("/v1/training", "An owner is training", self._training),
            signal("/v1/framework", "An owner is at work", self._framework, tp.Accepted, query=("name",)),
            get("/metrics", "The gauges, for Prometheus", self._prometheus),
            get("/v1/metrics", "The gauges, as JSON", self._metrics, tp.Metrics),
        ]

    async def _ask(self, request: rpc.Request[rpc.Reply], status_if_denied: int = 409) -> rpc.Reply:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                sock = unix_sockets.connect(self._config.node.directory, paths.CONTROL_SOCKET, timeout=0)
                reader, writer = await asyncio.open_unix_connection(sock=sock, limit=2**23)
                try:
                    writer.write(encode(request) + b"\n")
                    line = await reader.readuntil()
                finally:
                    writer.close()
        except (OSError, asyncio.IncompleteReadError):
            raise Unreachable("the node's executor does not answer; try again in a moment") from None
        reply = request.read_reply(line, "the node's API, by restarting the node")
        if isinstance(reply, rpc.Failure):
            raise HTTPException(status_if_denied, reply.error)
        return reply

    async def _candidates(self, *_: object) -> trainpulse.Candidates:
        return trainpulse.Candidates(True, trainpulse.candidates((await self._ask(GetOverview())).gpus))

    async def _lease(self, _: Request, asked: trainpulse.LeaseRequest) -> trainpulse.Lease:
        if not (self._token and self._config.harvest.allow_exec):
            raise HTTPException(403, "direct leases need both harvest.allow_exec and auth_token")
        request = StartDirectLease(
            self._config.auth_user, asked.command, asked.gpu_index, asked.owner or "", asked.ttl_seconds
        )
        if len(encode(request)) > MAX_SUBMISSION_BYTES:
            raise HTTPException(413, "the command is over 128 KiB; put large arguments in a file")
        return _shown(await self._ask(request))

    async def _leases(self, *_: object) -> trainpulse.Leases:
        return trainpulse.Leases(list(map(_shown, (await self._ask(GetOverview(True))).leases)))

    async def _release(self, _: Request, asked: trainpulse.ReleaseRequest) -> trainpulse.Lease:
        return _shown(await self._ask(EndDirectLease(asked.id), status_if_denied=404))

    async def _identify(self, request: Request) -> TrainingSample | None:
        """Say who sent a sample, or return None for a guest. Local programs need no token: the kernel names them."""
        host, port = request.client or ("", 0)
        authorization = request.headers.get("authorization")
        has_token = self._token and tcp_listener.has_bearer_token(authorization, self._token)
        relayed = "x-forwarded-for" in request.headers or "forwarded" in request.headers
        if not has_token and (relayed or http.from_a_browser(request) or not tcp_listener.is_loopback(host)):
            raise http.unauthorized()
        sender = await asyncio.to_thread(local_sender.find, host, port, request.scope["server"][1])
        overview = await self._ask(GetOverview())
        has_guests = any(gpu.lease_id for gpu in overview.gpus)
        if (
            sender
            and has_guests
            and await asyncio.to_thread(local_sender.is_guest, sender, overview.executor_pid)
        ):
            return None
        return TrainingSample(host=host, uid=sender.uid if sender else None, has_token=bool(has_token))

    async def _training(self, request: Request, _: object) -> str:
        signal, sample = await self._identify(request), None
        try:
            sample = training_samples.parse(await http.read_body(request))
        finally:  # the signal is acted on before the body is judged
            if signal:
                gpus = training_samples.gpus_named(sample, self._names)
                await self._ask(replace(signal, gpus=gpus), status_if_denied=403)
        if sample is None:
            raise HTTPException(400, "the body is not a JSON object; it was taken as a signal for every GPU")
        return "accepted"

    async def _framework(self, request: Request, body: object) -> trainpulse.Accepted:
        return trainpulse.Accepted(await self._training(request, body))

    async def _metrics(self, *_: object) -> trainpulse.Metrics:
        states = [gpu.state for gpu in (await self._ask(GetOverview())).gpus]
        ready = states.count("harvestable")
        values = (1, ready + states.count("idle"), ready, states.count("leased"))
        tags = {"simulated": "true"} if self._config.node.simulate else {}
        names = (f"{self._config.metrics_namespace}_harvest_{name}" for name in _GAUGES)
        return trainpulse.Metrics(
            [trainpulse.Series(name, value, "gauge", tags) for name, value in zip(names, values, strict=True)]
        )

    async def _prometheus(self, *_: object) -> str:
        """The gauges have no labels, so that queries written for TrainPulse match."""
        return "".join(
            f"# HELP {it.metric} {text}\n# TYPE {it.metric} gauge\n{it.metric} {it.value}\n"
            for it, text in zip((await self._metrics()).series, _GAUGES.values(), strict=True)
        )


async def serve(context: Context) -> None:
    await http.serve(
        context, "Sublet node", "node.listen", context.config.node.listen, Routes(context).endpoints()
    )
