"""Adding and removing users and nodes. The roster is stored in the fleet, and each broker follows it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from sublet import console
from sublet.auth import logins
from sublet.bus.connection import Bus, Fenced, Refused
from sublet.bus.streams import ROSTER, ROSTER_SUBJECT, Streams
from sublet.contracts import scheduler_api, subjects
from sublet.contracts.base import encode
from sublet.contracts.credentials import Credentials, Member, Roster
from sublet.contracts.stored import decode_stored
from sublet.errors import SubletError, Unreachable
from sublet_admin.fleet_folder import FleetFolder

_PATIENCE_SECONDS = 20
# A broker that is reloading can drop a connection without a word.
_MOST_SILENCES = 8


@asynccontextmanager
async def as_hub(hub: Credentials) -> AsyncIterator[Bus]:
    bus = await Bus.connect(hub, "admin")
    try:
        yield bus
    finally:
        await bus.close()


async def _read_roster(bus: Bus) -> tuple[int, Roster]:
    """The roster and its sequence number. A fleet that has just started is given time to store its first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while True:
                with suppress(Unreachable, Refused):
                    if last := await Streams(bus).last(ROSTER, ROSTER_SUBJECT):
                        return last[0], decode_stored(last[1], Roster, "the fleet's roster")
                await asyncio.sleep(0.2)
    raise Unreachable("the fleet has no roster; most of its brokers must be running, through: sublet broker")


async def _change(bus: Bus, edit: Callable[[tuple[Member, ...]], tuple[Member, ...]]) -> None:
    while True:
        sequence, roster = await _read_roster(bus)
        with suppress(Fenced):
            await bus.store(
                ROSTER_SUBJECT, encode(Roster(edit(roster.members), roster.revision + 1)), after=sequence
            )
            return


async def _wait_for_brokers(hub: Credentials, member: Member, admits: bool) -> None:
    """Wait until each broker admits the member, or refuses it, by logging in with its credentials."""

    async def agrees(url: str) -> bool | None:
        login = replace(hub, urls=(url,), user=logins.login(member), password=member.password)
        try:
            async with as_hub(login) as bus:
                return admits and (
                    member.role == "owner" or bool(await bus.survey(subjects.BROKER_INFO, 1, 0.5))
                )
        except Refused:
            return not admits
        except Unreachable:
            return None

    async def check(url: str) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                silences = 0
                while silences < _MOST_SILENCES:
                    if verdict := await agrees(url):
                        return
                    if verdict is None:
                        silences += 1
                    await asyncio.sleep(0.2)
        console.note(f"the broker at {url} has not confirmed it; it will follow when it rejoins the fleet")

    await asyncio.gather(*map(check, hub.urls))


async def listing(folder: FleetFolder) -> tuple[Member, ...]:
    async with as_hub(folder.hub) as bus:
        return (await _read_roster(bus))[1].members


async def add(folder: FleetFolder, member: Member, guest_user: str | None = None) -> None:
    def with_it(members: tuple[Member, ...]) -> tuple[Member, ...]:
        if logins.login(member) in map(logins.login, members):
            raise SubletError(
                f"{member.name} is in the fleet already; to replace its credentials, remove it first"
            )
        # The credentials are written before the roster, so that a password is never in force and lost.
        folder.issue(member, folder.hub, guest_user)
        return (*members, member)

    async with as_hub(folder.hub) as bus:
        await _change(bus, with_it)
    await _wait_for_brokers(folder.hub, member, admits=True)


async def remove(folder: FleetFolder, name: str, is_node: bool) -> Member:
    found = [it for it in await listing(folder) if it.name == name and (it.role == "node") == is_node]
    if not found:
        kind = "node" if is_node else "user"
        raise SubletError(f"there is no {kind} {name!r}; see: sublet {kind} list")
    async with as_hub(folder.hub) as bus:
        await _change(bus, lambda members: tuple(it for it in members if it not in found))
        await _wait_for_brokers(folder.hub, found[0], admits=False)
        if is_node:
            subject = f"{subjects.ADMIN_API}.{logins.HUB}.forget_node"
            try:
                await bus.request(subject, encode(scheduler_api.ForgetNode(name)), 5)
            except Unreachable:
                console.note(
                    f"no scheduler answered, so {name} is still counted when a job is judged possible"
                )
    folder.withdraw(found[0])
    return found[0]
