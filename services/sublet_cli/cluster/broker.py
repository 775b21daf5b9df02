"""A nats-server under the supervisor."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sublet import paths
from sublet.errors import SubletError
from sublet_cli.cluster.supervisor import Child

_ANY_PORT = -1


class Broker(Child):
    def __init__(
        self, program: Path, folder: Path, port: int, render: Callable[[int], bytes], log: Path
    ) -> None:
        super().__init__("nats", log)
        self.port = port or _ANY_PORT
        self._program = program
        self._folder = folder
        self._render = render

    async def start(self) -> None:
        """The first start takes any free port if it has to. After that, everyone knows the port."""
        for port in [self.port] if self.restarts else dict.fromkeys([self.port, _ANY_PORT]):
            if await self._listen_on(port):
                return
        raise SubletError(await self.last_words())

    async def last_words(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines() if self.log else []
        return f"nats-server did not start: {lines[-1] if lines else 'it said nothing'}; see {self.log}"

    async def _listen_on(self, port: int) -> bool:
        config = self._folder / "nats.conf"
        paths.write_atomically(config, self._render(port))
        for old in self._folder.glob("*.ports"):
            old.unlink()
        process = await self.spawn(
            [str(self._program), "-c", str(config), "--ports_file_dir", str(self._folder)]
        )
        # It writes this file once it listens. Connecting would not tell it from another program.
        while process.returncode is None:
            with suppress(StopIteration, OSError, ValueError, KeyError):
                listening = json.loads(next(self._folder.glob("*.ports")).read_bytes())
                self.port = int(listening["nats"][0].rpartition(":")[2])
                return True
            await asyncio.sleep(0.01)
        return False
