"""The end of `sublet run --sync`: bringing the job's results back, and saying what became of them."""

from sublet import console
from sublet.client.aio import AsyncClient
from sublet.contracts.cli_output import Fetched
from sublet.contracts.jobs import Job
from sublet.errors import SubletError
from sublet.units import format_size, plural


async def bring_back(client: AsyncClient, job: Job) -> bool:
    """Returns False if the results could not be fetched or written."""
    from sublet.files.send_listing import some_of

    try:
        fetched = await client.bring_back(job.id)
    except SubletError as error:
        console.note(str(error))
        return False
    if fetched.files:
        size = format_size(fetched.size_bytes)
        console.note(f"brought {plural(fetched.files, 'file')} ({size}) back to {fetched.folder}")
    note_set_aside(fetched)
    for why in sorted(set(fetched.left.values())):
        names = some_of([path for path, it in fetched.left.items() if it == why])
        console.note(f"NOT brought back, since {why}: {names}; see: sublet get {job.id} --to DIR")
    return True


def note_set_aside(fetched: Fetched) -> None:
    if fetched.set_aside:
        console.note(f"the files that were here under those names are now in {fetched.set_aside}")
