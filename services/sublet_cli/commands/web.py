"""`sublet web`: a link to the web page."""

from typing import Annotated

from cyclopts import Parameter

from sublet import console
from sublet.auth import web_tokens
from sublet.client.connection import ClusterConnection
from sublet.errors import SubletError
from sublet.host import state_folder
from sublet_cli import output
from sublet_cli.commands.arguments import JsonFlag


def web(
    gateway: Annotated[
        str | None, Parameter(help="A fleet's gateway, like https://sublet.example.org.")
    ] = None,
    /,
    *,
    json: JsonFlag = False,
) -> None:
    """Print a link that signs you in to the web page. On a fleet, with no gateway named, only the token.

    Keep it as secret as your credentials.
    """
    if gateway and not gateway.startswith(("http://", "https://")):
        raise SubletError(f"{gateway!r} is not a URL; write it like https://sublet.example.org")
    cluster = ClusterConnection(None, None, None)
    if fleet := cluster.fleet():
        token = web_tokens.token_of(fleet)
    else:
        connect = state_folder.connection_to_gateway(cluster.state)
        gateway, token = gateway or connect.gateway_url, connect.token
        if not gateway:
            raise SubletError(
                "this cluster has no web page, since gateway.listen is off; set it to an address"
            )
    link = gateway and web_tokens.link(gateway, token)
    if console.wants_json(json):
        output.show({"url": link, "token": token}, json)
    else:
        print(link or token)
