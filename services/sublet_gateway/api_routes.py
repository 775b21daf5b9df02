"""The routes of TrainPulse's coordinator. Whoever has the token acts as the user whose credentials the gateway has."""

from itertools import groupby

from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from sublet.bus.connection import Full
from sublet.client.aio import AsyncClient
from sublet.contracts import trainpulse
from sublet.contracts.jobs import Job, Retry, Submission
from sublet.daemon.http import Endpoint

_JOBS_LISTED = 1000


class Routes:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("GET", "/v1/pool", "Every node and its GPUs", self._pool, trainpulse.Pool),
            Endpoint("POST", "/v1/jobs", "Submit a job", self._submit, Job, Submission),
            Endpoint("GET", "/v1/jobs", "The newest 1,000 jobs", self._jobs, trainpulse.JobList),
            Endpoint("GET", "/v1/jobs/status", "One job", self._job, Job, query=("id",)),
            Endpoint("POST", "/v1/jobs/cancel", "Cancel a job", self._cancel, Job, trainpulse.CancelRequest),
            Endpoint("POST", "/v1/jobs/retry", "Run a finished job again", self._submit, Job, Retry),
            Endpoint("GET", "/metrics", "The gateway's own process, for Prometheus", self._metrics),
        ]

    async def _pool(self, *_: object) -> trainpulse.Pool:
        services = (await self._client.fleet_status()).services
        silent = {it.node for it in services if it.name in ("sensor", "executor") and not it.running}
        by_node = groupby(await self._client.gpus(), lambda gpu: gpu.node)
        return trainpulse.Pool(
            [
                trainpulse.PoolNode(name, name not in silent, trainpulse.candidates(gpus))
                for name, gpus in by_node
            ]
        )

    async def _submit(self, _: Request, submission: Submission | Retry) -> Job:
        try:
            return await self._client.job(await self._client.enqueue(submission))
        except Full as error:
            raise HTTPException(507, str(error)) from None

    async def _jobs(self, *_: object) -> trainpulse.JobList:
        return trainpulse.JobList(await self._client.jobs(limit=_JOBS_LISTED))

    async def _job(self, request: Request, _: object) -> Job:
        if not (job_id := request.query_params.get("id")):
            raise HTTPException(400, "say which job, as in /v1/jobs/status?id=7")
        return await self._client.job(job_id)

    async def _cancel(self, _: Request, asked: trainpulse.CancelRequest) -> Job:
        job = await self._client.job(asked.id)
        await self._client.cancel(job.id, reason=asked.reason)
        return await self._client.job(job.id)

    async def _metrics(self, *_: object) -> str:
        return generate_latest().decode()
