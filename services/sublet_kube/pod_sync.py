"""Keeps the pods' claim in step with the pods that are bound to this node."""

import asyncio
import logging
from pathlib import Path

from prometheus_client import Gauge

from sublet.config.schema import Config
from sublet.host.event_loop import first_of, pause
from sublet_kube import pods
from sublet_kube.kube_client import KubeClient, Retries
from sublet_kube.pods import Pod
from sublet_kube.pods_claim import PodsClaim

log = logging.getLogger(__name__)

_PODS = Gauge("sublet_kube_gpu_pods", "Live pods on this node that ask for GPUs")


class PodSync:
    def __init__(self, api: KubeClient, config: Config) -> None:
        self._api = api
        self._config = config
        self._claim = PodsClaim(config.node.directory)
        self._wake = asyncio.Event()
        # None until the API server has listed the pods. Until then, a claim that an earlier run left must stay.
        self._owners: list[Pod] | None = None

    async def run(self) -> None:
        await first_of(self._api.follow_pods(self._on_pods), self._keep_in_step())

    def _on_pods(self, found: list[Pod]) -> None:
        self._owners = [it for it in found if pods.is_owner(it, self._config.kube.resources)]
        self._wake.set()

    async def _keep_in_step(self) -> None:
        retries = Retries(f"claim GPUs in {self._config.node.directory}")
        while True:
            try:
                if self._owners is not None:
                    self._step(self._owners)
            except OSError as error:
                await retries.failed(error)
            else:
                retries.succeeded()
                await pause(self._wake, self._config.health.poll)

    def _step(self, owners: list[Pod]) -> None:
        if owners:
            uuids = pods.gpus_needed(owners, self._config.kube.resources, self._checkpoint())
            if self._claim.hold(uuids):
                fields = {"pods": [it.name for it in owners], "gpus": sorted(uuids) if uuids else "all"}
                log.info("claimed for pods", extra=fields)
        elif self._claim.release():
            log.info("no pod needs a GPU")
        _PODS.set(len(owners))

    def _checkpoint(self) -> bytes:
        try:
            return Path(self._config.kube.checkpoint).read_bytes()
        except OSError:
            return b""
