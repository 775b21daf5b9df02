"""Commands for a fleet's admin. Each loads what it needs only when it is run."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter

import sublet
from sublet import console
from sublet.auth import credentials
from sublet.contracts.cli_output import Listed
from sublet.contracts.credentials import Credentials, Member
from sublet.errors import SubletError
from sublet.host import paths, state_folder
from sublet_admin import members
from sublet_admin.fleet_folder import ADMIN, FleetFolder, new_member
from sublet_cli import output
from sublet_cli.commands.arguments import ConfigFile, Gpus, JsonFlag, Simulate, indices

if TYPE_CHECKING:
    from sublet.contracts.backup import BackupEnd

_NOT_WHOLE = 3

Fleet = Annotated[
    Path | None, Parameter(metavar="DIR", help="From sublet init. Default: SUBLET_FLEET, or ./fleet.")
]
Name = Annotated[str, Parameter(help="Letters, digits and _ . @ -")]
BackupFile = Annotated[Path, Parameter(help="The backup, like jobs.gz.")]
NoFiles = Annotated[bool, Parameter(help="Leave out jobs' snapshots and results.")]
NodeName = Annotated[str, Parameter(help="As in sublet gpus.")]
GuestUser = Annotated[
    str | None,
    Parameter(
        metavar="ACCOUNT",
        help="Lend from the start, in a sandbox, under this account. Default: only observe.",
    ),
]
Names = Annotated[
    list[str] | None, Parameter(metavar="NAME", help="May be repeated. More can be added later.")
]


def _listed(folder: FleetFolder, member: Member) -> Listed:
    return Listed(member.name, member.role, str(folder.folder_of(member)))


def init(
    *,
    broker: Annotated[
        list[str], Parameter(metavar="HOST[:PORT]", help="Once, or three times for a cluster.")
    ],
    node: Names = None,
    user: Names = None,
    guest_user: GuestUser = None,
    fleet: Fleet = None,
    if_missing: Annotated[bool, Parameter(help="Do nothing if the fleet's folder is there already.")] = False,
) -> None:
    """Write the certificates, credentials and settings of a new fleet."""
    folder = FleetFolder(fleet)
    if if_missing and folder.exists:
        return
    first = [new_member(ADMIN, "admin"), *(new_member(name, "user") for name in user or ())]
    try:
        folder.create(broker, first + [new_member(name, "node") for name in node or ()], guest_user)
    except OSError as error:
        raise SubletError(f"cannot write {folder.path}: {error.strerror}; give another --fleet") from None
    steps = [
        f"Wrote {folder.path}. Keep it private: it holds every secret. Copy each folder to its host, and run:",
        "",
        "  brokers/HOST    sublet broker DIR",
        "  scheduler       sublet scheduler --config DIR/sublet.toml     (on one host or several)",
        "  nodes/NAME      sublet node --config DIR/sublet.toml",
        "  users/NAME      export SUBLET_CREDENTIALS=DIR/credentials.json",
        "",
        "Then check any of them with sublet doctor, and add more with sublet user add and sublet node add.",
    ]
    print("\n".join(map(console.escape_controls, steps)))


async def broker(
    folder: Annotated[Path, Parameter(help="This broker's folder, from sublet init.")],
    /,
    *,
    store: Annotated[
        Path | None, Parameter(metavar="DIR", help="Where to keep data. Default: FOLDER/store.")
    ] = None,
    accept_loss: Annotated[
        bool, Parameter(help="Go on without what the store has lost. See docs/recovery.md.")
    ] = False,
) -> None:
    """Run one broker, and keep its accounts in step with the fleet's."""
    from sublet_supervisor import roles

    await roles.broker(folder.absolute(), (store or folder / "store").absolute(), accept_loss)


def scheduler(*, config: ConfigFile = None) -> None:
    """Run a scheduler. If another leads, this one stands by."""
    from sublet_supervisor import roles

    roles.single_service("scheduler", config)


def gateway(*, config: ConfigFile = None) -> None:
    """Serve the fleet's HTTP API, as the user whose credentials it has."""
    from sublet_supervisor import roles

    roles.single_service("gateway", config)


def kube(*, config: ConfigFile = None) -> None:
    """Beside a node in Kubernetes: taint the Node while it is unhealthy, and claim GPUs for its pods."""
    from sublet_supervisor import roles

    roles.kube(config)


def warden(*, config: ConfigFile = None) -> None:
    """Report each user's use of this host, and apply the limits that policies ask for."""
    from sublet_supervisor import roles

    roles.warden(config)


node = App(name="node", help="Run this machine as a node, or add, remove and list the fleet's nodes.")
user = App(name="user", help="Add, remove and list the fleet's users.")


@node.default
def _run_node(*, config: ConfigFile = None, simulate: Simulate = None) -> None:
    from sublet_supervisor import roles

    roles.node(config, simulate)


@node.command(name="add")
async def _add_node(
    name: Name, /, *, guest_user: GuestUser = None, fleet: Fleet = None, json: JsonFlag = False
) -> None:
    """Admit a node, and write its credentials and settings."""
    folder, member = FleetFolder(fleet), new_member(name, "node")
    await members.add(folder, member, guest_user)
    output.show(_listed(folder, member), json)


@user.command(name="add")
async def _add_user(
    name: Name,
    /,
    *,
    role: Annotated[
        Literal["user", "admin", "owner"], Parameter(help="An owner can only publish training.resumed.")
    ] = "user",
    fleet: Fleet = None,
    json: JsonFlag = False,
) -> None:
    """Admit a user, and write their credentials."""
    folder, member = FleetFolder(fleet), new_member(name, role)
    await members.add(folder, member)
    output.show(_listed(folder, member), json)


def _add_remove_and_list(app: App, is_node: bool) -> None:
    @app.command(name="remove")
    async def remove(name: Name, /, *, fleet: Fleet = None) -> None:
        """Disconnect it, and refuse its credentials from now on."""
        console.note(f"removed {(await members.remove(FleetFolder(fleet), name, is_node)).name}")

    @app.command(name="list")
    async def listing(*, fleet: Fleet = None, json: JsonFlag = False) -> None:
        """List those that are admitted."""
        folder = FleetFolder(fleet)
        output.show(
            [_listed(folder, it) for it in await members.listing(folder) if (it.role == "node") == is_node],
            json,
        )


_add_remove_and_list(node, is_node=True)
_add_remove_and_list(user, is_node=False)


async def drain(
    node: NodeName,
    /,
    *,
    gpu: Gpus = None,
    reason: Annotated[str, Parameter(show_default=False, help="Shown in sublet gpus.")] = "",
    detach: Annotated[
        bool, Parameter(help="Also let go of the driver, so that the GPU can be reset.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Take a node or some of its GPUs out of lending. Their jobs are stopped and requeued."""
    async with sublet.AsyncClient() as client:
        output.show(await client.drain(node, indices(gpu), reason=reason, detach=detach), json)


async def undrain(node: NodeName, /, *, gpu: Gpus = None, json: JsonFlag = False) -> None:
    """Lift the drain of a whole node, or with --gpu those of some GPUs. Prints the drains that stay."""
    async with sublet.AsyncClient() as client:
        output.show(await client.undrain(node, indices(gpu)), json)


def _hub(fleet: Path | None) -> Credentials:
    """The hub's credentials: the fleet's if its folder is here, or else the personal cluster's."""
    from sublet_supervisor import up

    folder = FleetFolder(fleet)
    return folder.hub if fleet or folder.exists else up.hub(Path(paths.state_dir())) or folder.hub


def _show_backup(end: "BackupEnd", json: bool) -> int:
    output.show(end, json)
    for it in end.damaged:
        console.note(f"the files of job {it.job_id} are NOT whole in the backup: {it.problem}")
    return _NOT_WHOLE if end.damaged else 0


async def backup(
    file: BackupFile, /, *, no_files: NoFiles = False, fleet: Fleet = None, json: JsonFlag = False
) -> int:
    """Save every job with its output and files, drains, policies and violations to a new file, while the cluster runs.

    Exits with 3 if the backup was made, but some jobs' files could not be read whole.
    """
    from sublet_admin.backup import save

    async with members.as_hub(_hub(fleet)) as bus:
        return _show_backup(await save(bus, file, not no_files), json)


async def restore(
    file: BackupFile, /, *, no_files: NoFiles = False, fleet: Fleet = None, json: JsonFlag = False
) -> int:
    """Load a backup into a cluster that has had no jobs yet. Jobs keep their ids.

    Exits with 3 if the backup was loaded, but some jobs' files are not whole in it.
    """
    from sublet_admin import backup

    async with members.as_hub(_hub(fleet)) as bus:
        return _show_backup(await backup.restore(bus, file, not no_files), json)


async def doctor(*, config: ConfigFile = None, json: JsonFlag = False) -> int:
    """Check this host and its cluster, and say how to mend what is wrong. Exits with 1 on a failure."""
    from sublet.client.connection import ClusterConnection
    from sublet.config.load import load
    from sublet_admin.doctor import run_checks

    settings, cluster = load(config, say=console.note), ClusterConnection(None, None, None)
    file, store = settings.nats.credentials, None
    if not (found := credentials.resolve(settings.nats.url, file)):
        if found := cluster.fleet():
            file = credentials.usual_file()
        else:
            file, store = None, cluster.state / "broker"
            found = cluster.personal() if state_folder.has_cluster(cluster.state) else None
    checks = await run_checks(settings, found, file, store)
    output.show(checks, json)
    return int(any(check.status == "fail" for check in checks))
