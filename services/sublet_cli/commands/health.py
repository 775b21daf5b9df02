"""Commands about the health of GPUs."""

from typing import Annotated

from cyclopts import App, Parameter

from sublet import simulated
from sublet.client import local_sensor
from sublet.client.aio import AsyncClient
from sublet.contracts.gpus import Gpu
from sublet.contracts.health import MAX_RUNS
from sublet.errors import SubletError, Unreachable
from sublet_cli import output
from sublet_cli.commands.arguments import ConfigFile, Gpus, JsonFlag, Simulate, duration, indices

Node = Annotated[str | None, Parameter(help="As in sublet gpus. Default: this machine.")]

_EXIT_CODES = {"passed": 0, "failed": 3, "could_not_run": 4}
_MAX_REASON = 300


def _node_runs_here() -> bool:
    try:
        return bool(local_sensor.node_here())
    except Unreachable:
        return False


def _of_node(node: str, gpus: list[Gpu]) -> list[Gpu]:
    if not (own := [gpu for gpu in gpus if gpu.node == node]):
        raise SubletError(f"there is no node {node!r}; see: sublet gpus")
    return own


async def health(
    node: Annotated[str | None, Parameter(help="Default: every node.")] = None, /, *, json: JsonFlag = False
) -> None:
    """Show each GPU's faults, notes and last pulse."""
    async with AsyncClient() as client:
        try:
            gpus = await client.gpus()
        except Unreachable:
            if not _node_runs_here():
                raise
            gpus = list((await client.health()).gpus)
    output.show(gpus if node is None else _of_node(node, gpus), json, view="health")


async def pulse(
    node: Node = None,
    /,
    *,
    gpu: Gpus = None,
    runs: Annotated[int | None, Parameter(help="Runs of five timed passes on each GPU. Default: 5.")] = None,
    alone: Annotated[bool, Parameter(help="Leave out a node that is running here.")] = False,
    simulate: Simulate = None,
    config: ConfigFile = None,
    json: JsonFlag = False,
) -> int:
    """Time and check the GPUs that are not in use. It needs no cluster.

    Exits with 0 if they passed, 3 if any failed, and 4 if none could be checked. For a vendor:
    `sublet pulse --runs 10 --json > evidence.json`
    """
    if runs is not None and not 1 <= runs <= MAX_RUNS:
        raise SubletError(f"--runs must be from 1 to {MAX_RUNS}")
    alone = alone or simulate is not None or config is not None
    if alone and node is not None:
        raise SubletError("--alone, --simulate and --config are for this machine; leave out the node's name")
    if node is None and (alone or not _node_runs_here()):
        from sublet_supervisor import standalone_pulse

        result = await standalone_pulse.run(config, simulate, indices(gpu), runs)
    else:
        async with AsyncClient() as client:
            result = await client.pulse(node, indices(gpu), runs=runs)
    output.show(result, json)
    return _EXIT_CODES[result.outcome]


async def pulses(
    node: Annotated[str | None, Parameter(help="Default: every node.")] = None,
    /,
    *,
    since: Annotated[str, Parameter(metavar="DURATION", help="How far back. 30 days are kept.")] = "7d",
    json: JsonFlag = False,
) -> None:
    """List past pulses."""
    async with AsyncClient() as client:
        found = await client.pulses(node or "", within_seconds=duration("--since", since))
        if node and not found:  # a node that has been removed still has its history
            _of_node(node, await client.gpus())
    output.show(found, json)


quarantine = App(name="quarantine", help="Set or clear a quarantine by hand.")


@quarantine.command(name="set")
async def _set(
    node: Node = None,
    /,
    *,
    gpu: Gpus = None,
    reason: Annotated[str, Parameter(show_default=False, help="Shown in sublet gpus.")] = "",
    json: JsonFlag = False,
) -> None:
    """Lend these GPUs no more, until the quarantine is cleared. Their jobs are stopped and requeued."""
    if len(reason) > _MAX_REASON:
        raise SubletError(f"--reason is over {_MAX_REASON} characters; shorten it")
    async with AsyncClient() as client:
        output.show((await client.quarantine(node, indices(gpu), reason=reason)).gpus, json, view="health")


@quarantine.command(name="clear")
async def _clear(node: Node = None, /, *, gpu: Gpus = None, json: JsonFlag = False) -> None:
    """Forget these GPUs' faults. Where pulses run, each has one before it is lent."""
    async with AsyncClient() as client:
        output.show((await client.clear_quarantine(node, indices(gpu))).gpus, json, view="health")


def impair(
    fault: Annotated[simulated.Impairment, Parameter(help="The first four show only in a pulse.")],
    /,
    *,
    gpu: Annotated[str, Parameter(metavar="LIST", help="Indices, like 0,1.")] = "0",
) -> None:
    """Give a simulated GPU a fault for the health checks to find, or with `none` mend it."""
    simulated.impair(indices(gpu), fault)
