"""Calls to the Kubernetes API server. This is the only code that imports the client library."""

import asyncio
import logging
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, TypeVar

import httpx2
import msgspec
from lightkube import ALL_NS, ApiError, AsyncClient, KubeConfig
from lightkube.resources import core_v1
from lightkube.types import PatchType

from sublet.errors import SubletError, Unreachable
from sublet_kube import node_status
from sublet_kube.node_status import Condition, KubeNode
from sublet_kube.pods import Pod

log = logging.getLogger(__name__)

_T = TypeVar("_T")

# A connection that died silently looks like a quiet watch, so each watch is restarted after this long.
_RELIST_SECONDS = 120
_LONGEST_RETRY_SECONDS = 5
_ADVICE = {
    401: "check the service account's token",
    403: "apply deploy/kubernetes/health/rbac.yaml, and run as its service account",
    404: "set NODE_NAME to this node's name in kubectl get nodes",
}


class Stale(Unreachable):
    """A write or a watch began from a version that is no longer current. The caller should read again."""


class Retries:
    """Backs off between tries at something that fails, and logs each new cause once."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._error: str | None = None
        self._seconds = 0.05

    async def failed(self, error: Exception) -> None:
        if str(error) != self._error:
            level = logging.INFO if isinstance(error, Stale) else logging.WARNING
            log.log(level, f"cannot {self._what}; trying again", extra={"error": str(error)})
        self._error, self._seconds = str(error), min(self._seconds * 2, _LONGEST_RETRY_SECONDS)
        await asyncio.sleep(self._seconds * random.uniform(0.5, 1))

    def succeeded(self) -> None:
        self._error, self._seconds = None, 0.05


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPStatusError as error:
        status = error.status if isinstance(error, ApiError) else None
        code = (status.code or 0) if status else error.response.status_code
        said = f"the API server answered {code}" + (f": {status.message}" if status else "")
        kind = Stale if code in (409, 410) else Unreachable
        raise kind(f"{said}; {_ADVICE[code]}" if code in _ADVICE else said) from None
    except (httpx2.HTTPError, OSError, msgspec.DecodeError) as error:
        raise Unreachable(f"the API server does not answer ({str(error) or type(error).__name__})") from None


def _node(found: core_v1.Node | core_v1.NodeStatus) -> KubeNode:
    data: dict[str, Any] = found.to_dict()
    status = data.get("status", {})
    conditions = {it["type"]: it for it in status.get("conditions", ())}
    ready, ours = conditions.get("Ready", {}), conditions.get(node_status.CONDITION)
    since = datetime.fromisoformat(ready.get("lastTransitionTime") or data["metadata"]["creationTimestamp"])
    condition = Condition(ours["status"], ours.get("reason", ""), ours.get("message", "")) if ours else None
    return KubeNode(
        version=data["metadata"]["resourceVersion"],
        boot_id=status.get("nodeInfo", {}).get("bootID", ""),
        ready_since=since.timestamp() if ready.get("status") == "True" else None,
        validated=data["metadata"].get("annotations", {}).get(node_status.VALIDATED),
        taints=tuple(data.get("spec", {}).get("taints", ())),
        condition=condition,
    )


def _pod(found: core_v1.Pod) -> Pod:
    data: dict[str, Any] = found.to_dict()
    meta, spec = data["metadata"], data["spec"]
    containers = *spec["containers"], *spec.get("initContainers", ())
    # A device's request always equals its limit.
    limits = (it.get("resources", {}).get("limits", {}) for it in containers)
    return Pod(
        uid=meta["uid"],
        name=f"{meta['namespace']}/{meta['name']}",
        phase=data.get("status", {}).get("phase", "Pending"),
        resources=frozenset(name for it in limits for name, amount in it.items() if amount != "0"),
        has_resource_claims=bool(spec.get("resourceClaims")),
    )


class KubeClient:
    """The API calls that one node needs. Every failure raises `Unreachable`."""

    def __init__(self, node_name: str) -> None:
        self.node_name = node_name
        try:
            named = os.environ.get("KUBECONFIG")
            config = KubeConfig.from_file(named) if named else KubeConfig.from_service_account()
            self._client = AsyncClient(config, field_manager="sublet")
        except Exception as error:  # a malformed file makes the library raise errors of any type
            raise SubletError(
                f"no credentials for Kubernetes ({error}); run in a pod with a service account, or set KUBECONFIG"
            ) from None

    async def aclose(self) -> None:
        await self._client.close()

    async def node(self) -> KubeNode:
        with _translate_errors():
            return _node(await self._client.get(core_v1.Node, self.node_name))

    async def all_nodes(self) -> list[KubeNode]:
        with _translate_errors():
            return [_node(it) async for it in self._client.list(core_v1.Node, chunk_size=200)]

    async def set_condition(self, node: KubeNode, condition: Condition) -> KubeNode:
        """Write Sublet's condition. Conditions merge by type, so the kubelet's are left alone."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        entry = {"type": node_status.CONDITION, "lastHeartbeatTime": now, **msgspec.structs.asdict(condition)}
        if not node.condition or node.condition.status != condition.status:
            entry["lastTransitionTime"] = now
        patch = {"status": {"conditions": [entry]}}
        with _translate_errors():
            return _node(await self._client.patch(core_v1.NodeStatus, self.node_name, patch))

    async def set_taints(
        self, node: KubeNode, taints: Sequence[Mapping[str, object]], validated: str | None
    ) -> KubeNode:
        """Write the taints and Sublet's annotation. Raises `Stale` if the Node has changed since it was read."""
        patch = {
            "metadata": {"resourceVersion": node.version, "annotations": {node_status.VALIDATED: validated}},
            "spec": {"taints": taints},
        }
        with _translate_errors():
            found = await self._client.patch(core_v1.Node, self.node_name, patch, patch_type=PatchType.MERGE)
            return _node(found)

    async def follow_node(self, report: Callable[[list[KubeNode]], None]) -> None:
        await self._follow(core_v1.Node, _node, report, fields={"metadata.name": self.node_name})

    async def follow_pods(self, report: Callable[[list[Pod]], None]) -> None:
        fields = {"spec.nodeName": self.node_name}
        await self._follow(core_v1.Pod, _pod, report, namespace=ALL_NS, fields=fields)

    async def _follow(
        self, kind: Any, read: Callable[[Any], _T], report: Callable[[list[_T]], None], **scope: Any
    ) -> None:
        """Report the whole list, at first and after each change. A failure is never reported as an empty list."""
        retries = Retries(f"watch {kind.__name__}s")
        while True:
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RELIST_SECONDS):
                        with _translate_errors():
                            listing = self._client.list(kind, **scope)
                            known = {it.metadata.uid: read(it) async for it in listing}
                            report(list(known.values()))
                            version = listing.resourceVersion
                            changes = self._client.watch(kind, resource_version=version, **scope)
                            async for change, it in changes:
                                retries.succeeded()
                                known[it.metadata.uid] = read(it)
                                if change == "DELETED":
                                    del known[it.metadata.uid]
                                report(list(known.values()))
                retries.succeeded()
            except Unreachable as error:
                await retries.failed(error)
