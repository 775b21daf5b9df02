"""Writing and reading JetStream's object store a piece at a time. nats-py's own calls want a whole object."""

import base64
import json

from nats.js.errors import NotFoundError

from sublet.bus.connection import Bus
from sublet.bus.streams import CHECKPOINT_BUCKET, CHECKPOINTS

_PIECES = f"$O.{CHECKPOINT_BUCKET}.C."
_API_SECONDS = 5


def _metadata_subject(name: str) -> str:
    return f"$O.{CHECKPOINT_BUCKET}.M.{base64.urlsafe_b64encode(name.encode()).decode()}"


class ObjectStore:
    """The checkpoints' bucket. An object's name is one token of a subject, and is used once."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._js = bus.nats.jetstream(timeout=_API_SECONDS)

    async def append(self, name: str, piece: bytes) -> None:
        await self._bus.store(_PIECES + name, piece)

    async def seal(self, name: str, size: int, pieces: int, sha256: str) -> None:
        digest = f"SHA-256={base64.urlsafe_b64encode(bytes.fromhex(sha256)).decode()}"
        metadata = {
            "name": name,
            "bucket": CHECKPOINT_BUCKET,
            "nuid": name,
            "size": size,
            "chunks": pieces,
            "digest": digest,
        }
        await self._bus.store(_metadata_subject(name), json.dumps(metadata).encode())

    async def piece(self, name: str, after: int) -> tuple[int, bytes] | None:
        """The sequence number and bytes of an object's next piece, or None after its last."""
        request = json.dumps({"seq": after + 1, "next_by_subj": _PIECES + name}).encode()
        answer = json.loads(
            await self._bus.request(f"$JS.API.STREAM.MSG.GET.{CHECKPOINTS}", request, _API_SECONDS)
        )
        if "message" in answer:
            return answer["message"]["seq"], base64.b64decode(answer["message"]["data"])
        with self._bus.translating():
            await self._js.stream_info(CHECKPOINTS)  # raises, unless it is the piece that is missing
        return None

    async def names(self) -> set[str]:
        with self._bus.translating():
            try:
                found = await self._js.stream_info(CHECKPOINTS, subjects_filter=f"{_PIECES}*")
            except NotFoundError:
                return set()
        return {subject.removeprefix(_PIECES) for subject in found.state.subjects or ()}

    async def delete(self, name: str) -> None:
        with self._bus.translating():
            for subject in (_metadata_subject(name), _PIECES + name):
                await self._js.purge_stream(CHECKPOINTS, subject=subject)
