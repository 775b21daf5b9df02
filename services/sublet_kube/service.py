"""The service's two halves, which share only the connection to the API server."""

import logging
import os
from contextlib import aclosing

from sublet.service import Context, first_of
from sublet_kube.api import Api
from sublet_kube.mirror import Mirror
from sublet_kube.tenants import Tenants


async def serve(context: Context) -> None:
    config = context.config
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # it logs every request
    async with aclosing(Api(os.environ.get("NODE_NAME") or config.node.name)) as api:
        context.ready()
        await first_of(Mirror(api, config).run(), Tenants(api, config).run(), context.stopping.wait())
