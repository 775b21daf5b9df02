"""The gateway's entry point: one HTTP server for the API and the web page."""

from sublet.auth import logins
from sublet.client.aio import AsyncClient
from sublet.daemon import http
from sublet.daemon.main import Context
from sublet.errors import SubletError
from sublet_gateway.api_routes import Routes
from sublet_gateway.web.routes import PageRoutes
from sublet_gateway.web.sessions import Sessions


async def serve(context: Context) -> None:
    config, credentials = context.config, context.credentials
    if not config.token():
        raise SubletError(
            "the gateway runs commands, which needs authentication; set auth_token or auth_token_file"
        )
    if not (credentials and (credentials.user or "").startswith(logins.USER_PREFIX)):
        raise SubletError("the gateway acts as one user; give it the config in that user's folder")
    async with AsyncClient(credentials=credentials) as client:
        sessions = Sessions(client, credentials, config.token() or "")
        page = PageRoutes(client, sessions, config.gateway.trace_url, context.stopping)
        endpoints = [*Routes(client).endpoints(), *page.endpoints()]
        await http.serve(context, "Sublet gateway", "gateway.listen", config.gateway.listen, endpoints)
        await page.closed()
        await sessions.close()
