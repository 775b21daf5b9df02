"""`sublet selftest`."""

import asyncio
import signal
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from sublet import console
from sublet.errors import SubletError
from sublet_cli import output
from sublet_cli.commands.arguments import ConfigFile, JsonFlag, Simulate

_EXIT_CODES = {"passed": 0, "failed": 1, "interrupted": 75}


async def selftest(
    *,
    simulate: Simulate = None,
    config: ConfigFile = None,
    to: Annotated[Path, Parameter(metavar="FILE")] = Path("sublet-selftest.json"),
    json: JsonFlag = False,
) -> int:
    """Prove on an idle GPU that an owner who changes nothing gets it back empty. It takes under three minutes.

    It needs no cluster. Exits with 1 on a failure, and with 75 if the GPU's owner interrupts it.

    Parameters
    ----------
    to
        Where to write the result, as JSON.
    """
    from sublet_admin.selftest.run import run

    if simulate is not None and simulate < 1:
        raise SubletError("--simulate needs at least 1 GPU; leave it out to use the real ones")

    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signal.raise_signal, signal.SIGINT)
    report = await run(config, simulate)
    output.show(report if console.wants_json(json) else list(report.checks), json)
    try:
        to.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    except OSError as error:
        raise SubletError(f"cannot write {to}: {error.strerror}; name another file with --to") from None
    on_what = ", on a simulated GPU" if report.simulated else ""
    console.note(
        f"the self-test {report.verdict.replace('interrupted', 'was interrupted')}{on_what}; its figures are in {to}"
    )
    return _EXIT_CODES[report.verdict]
