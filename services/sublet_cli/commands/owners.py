"""Commands for people who own GPUs."""

import signal
from typing import Annotated

from cyclopts import Parameter

import sublet
from sublet import console, simulated
from sublet.errors import SubletError
from sublet.host import processes
from sublet.units import parse_written_size
from sublet_cli import output
from sublet_cli.commands.arguments import CommandWords, JsonFlag, duration
from sublet_cli.fast import claim as plain_claim

GpuList = Annotated[str | None, Parameter(metavar="LIST")]


def claim(
    *command: CommandWords,
    gpu: GpuList = None,
    timeout: Annotated[str, Parameter(metavar="DURATION")] = "60s",
    strict: bool = False,
) -> int:
    """Take GPUs back, wait until they are empty, and hold them while your command runs.

    If Sublet is not running, this warns and runs the command anyway. Example:
    `sublet claim --gpu 0,1 -- python train.py`

    Parameters
    ----------
    gpu
        Indices as your command sees them, or UUIDs, like 0,1. Default: all that it can see.
    timeout
        How long to wait for the memory before saying what still holds it.
    strict
        After a timeout or a refusal, exit with 125 rather than run the command.
    """
    if not command:
        raise SubletError("there is no command; give one after --, like: sublet claim -- python train.py")
    return plain_claim.run(list(command), gpu, duration("--timeout", timeout), strict)


async def claims(*, json: JsonFlag = False) -> None:
    """List the claims on this machine, with their users and PIDs."""
    async with sublet.AsyncClient() as client:
        output.show(await client.claims(), json)


async def unclaim(
    id: Annotated[str, Parameter(help="From `sublet claims`.")], /, *, json: JsonFlag = False
) -> None:
    """Break a claim. Its processes are left alone, and still count as an owner if they use the GPU."""
    async with sublet.AsyncClient() as client:
        output.show(await client.unclaim(id), json)


def occupy(
    *command: CommandWords,
    gpu: GpuList = None,
    memory: Annotated[str, Parameter(metavar="SIZE")] = "1GiB",
    utilization: int = 100,
) -> int:
    """Use a simulated GPU, as a CUDA program would, while a command runs or until Ctrl-C.

    Outside a job this plays an owner who knows nothing of Sublet. Inside one, it plays a guest.

    Parameters
    ----------
    gpu
        The node's indices, like 0,1. Default: CUDA_VISIBLE_DEVICES, or else 0.
    memory
        How much of each GPU to take.
    utilization
        The percentage to show.
    """
    try:
        size = parse_written_size(memory)
    except ValueError as error:
        raise SubletError(f"--memory: {error}") from None
    if not 0 <= utilization <= 100:
        raise SubletError("--utilization is a percentage, from 0 to 100")
    simulated.occupy(gpu.split(",") if gpu else None, memory_bytes=size, utilization_pct=utilization)
    if command:
        return processes.exec_command(list(command))
    console.note("using the simulated GPU; Ctrl-C lets it go")
    signal.pause()
    return 0
