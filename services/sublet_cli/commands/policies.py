"""Commands about fair use. Each loads what it needs only when it is run."""

from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from sublet import console
from sublet.client.aio import AsyncClient
from sublet.errors import SubletError
from sublet_cli import output
from sublet_cli.commands.arguments import ConfigFile, JsonFlag, duration

PolicyFile = Annotated[Path, Parameter(help="Policies, in TOML or JSON.")]

policy = App(name="policy", help="Check, try, apply and explain policies, or run the policy service.")


@policy.command(name="check")
def _check(file: PolicyFile, /, *, json: JsonFlag = False) -> None:
    """Read a policy file, and say what it means or what is wrong with it. It needs no cluster."""
    from sublet_policy.inputs import policy_file

    output.show(policy_file.read(file), json, "policies")


@policy.command(name="replay")
def _replay(
    file: PolicyFile,
    usage: Annotated[Path, Parameter(help="CSV, with the columns time_s,host,user,cpu_cores,memory_bytes.")],
    /,
    *,
    interval: Annotated[
        str | None,
        Parameter(
            metavar="DURATION", help="The time that a row covers. Default: the usual time between rows."
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """List the violations that policies would have found in recorded use. It needs no cluster."""
    from sublet_policy.engine import scope, simulator
    from sublet_policy.inputs import policy_file, usage_csv

    seconds = None if interval is None else duration("--interval", interval)
    if seconds == 0:
        raise SubletError("--interval must be above 0; write it like 30s")
    policies = policy_file.read(file)
    samples = usage_csv.read(usage, policies, console.note)
    hosts = {it.host for it in samples}
    for it in policies:
        if it.query:
            console.note(f"policy {it.name!r} is left out, since only Prometheus can answer its query")
        elif it.above and hosts and not any(scope.covers(it, host) for host in hosts):
            console.note(f"policy {it.name!r} covers none of the hosts in {usage}")
    output.show(simulator.replay(policies, samples, seconds), json, "policies:replay")


@policy.command(name="apply")
async def _apply(file: PolicyFile, /, *, json: JsonFlag = False) -> None:
    """Replace all of the fleet's policies with those in a file. For admins."""
    from sublet_policy.inputs import policy_file

    policy_file.read(file)  # so that a fault is told with the file's name
    async with AsyncClient() as client:
        output.show(await client.apply_policies(file), json, "policies")


@policy.command(name="list")
async def _list(*, json: JsonFlag = False) -> None:
    """List the policies in force, and what keeps any of them from working."""
    async with AsyncClient() as client:
        output.show(await client.policies(), json, "policies")


@policy.command(name="explain")
async def _explain(
    user: Annotated[str | None, Parameter(help="Default: you. Another is for admins.")] = None,
    /,
    *,
    json: JsonFlag = False,
) -> None:
    """Say which limits hold on a user, or why none does."""
    async with AsyncClient() as client:
        output.show(await client.standing(user), json, "policies")


@policy.command(name="serve")
def _serve(*, config: ConfigFile = None) -> None:
    """Run the policy service, with the scheduler's credentials. If another leads, this one stands by."""
    from sublet_supervisor import roles

    roles.single_service("policy", config)


async def violations(
    *,
    user: Annotated[str | None, Parameter(metavar="NAME", help="Only this user's.")] = None,
    active: Annotated[bool, Parameter(help="Only those that have not ended.")] = False,
    json: JsonFlag = False,
) -> None:
    """List your violations of policies. An admin sees everybody's."""
    async with AsyncClient() as client:
        output.show(await client.violations(user, only_active=active), json, "policies")


async def pardon(
    which: Annotated[str | None, Parameter(help="A violation's id, or a user for all of theirs.")] = None,
    /,
    *,
    user: Annotated[str | None, Parameter(metavar="NAME", help="For a user whose name is a number.")] = None,
    reason: Annotated[str, Parameter(show_default=False, help="Shown to the user.")] = "",
    json: JsonFlag = False,
) -> None:
    """End a violation now and lift its limits. It no longer counts as an offence. For admins."""
    if (which is None) == (user is None):
        raise SubletError("give a violation's id, or else a user; see: sublet violations --active")
    name = which or user or ""
    is_id = user is None and name.isascii() and name.isdigit() and len(name) < 18
    async with AsyncClient() as client:
        output.show(await client.pardon(int(name) if is_id else name, reason=reason), json, "policies")
