"""Commands that run a cluster, or look at one. Each loads what it starts only when it is run."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sublet.client.aio import AsyncClient
from sublet_cli import output
from sublet_cli.commands.arguments import ConfigFile, JsonFlag, Simulate, duration


async def up(
    *,
    simulate: Simulate = None,
    observe: bool = False,
    idle_window: Annotated[str | None, Parameter(metavar="DURATION")] = None,
    state: Annotated[Path | None, Parameter(metavar="DIR")] = None,
    config: ConfigFile = None,
    no_fetch: bool = False,
    accept_loss: bool = False,
) -> None:
    """Run a personal cluster on this machine, until Ctrl-C.

    It listens on loopback only, and runs jobs as you. The queue and the history are kept for next time.

    Parameters
    ----------
    observe
        Show which GPUs are idle, and lend none.
    idle_window
        How long a GPU must be idle before it is lent. Default: 5m, or 2s with --simulate.
    state
        Where to keep everything. Default: SUBLET_STATE, or else ~/.local/state/sublet.
    no_fetch
        Never download a nats-server. SUBLET_NO_FETCH=1 does the same.
    accept_loss
        Go on without what the broker's store has lost. See docs/recovery.md.
    """
    from sublet_supervisor import up as supervisor_up

    if idle_window is not None:
        duration("--idle-window", idle_window)
    settings = supervisor_up.load_config(
        config, state, simulate=simulate, observe=observe, idle_window=idle_window
    )
    await supervisor_up.run(settings, may_fetch=not no_fetch, accept_loss=accept_loss)


async def status(*, json: JsonFlag = False) -> None:
    """Show the cluster's services, with their PIDs and versions."""
    async with AsyncClient() as client:
        output.show(await client.status(), json)


async def gpus(*, json: JsonFlag = False) -> None:
    """List the GPUs, each with its state and the reason for it."""
    async with AsyncClient() as client:
        output.show(await client.gpus(), json)


async def demo() -> None:
    """Watch the whole loop on simulated GPUs, in under a minute. It leaves nothing behind."""
    from sublet_cli.demo import story

    await story.tell()
