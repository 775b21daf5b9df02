"""The kube process. It runs `NodeSync` and `PodSync`, which share only the connection to the API server."""

import logging
import os
from contextlib import aclosing

from sublet.daemon.main import Context
from sublet.host.event_loop import first_of
from sublet_kube.kube_client import KubeClient
from sublet_kube.node_sync import NodeSync
from sublet_kube.pod_sync import PodSync


async def serve(context: Context) -> None:
    config = context.config
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # it logs every request
    async with aclosing(KubeClient(os.environ.get("NODE_NAME") or config.node.name)) as api:
        context.ready()
        await first_of(NodeSync(api, config).run(), PodSync(api, config).run(), context.stopping.wait())
