"""The base of every typed request, how its reply is read, and paging. `sublet.daemon.rpc` serves requests."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar, get_args

import msgspec

from sublet.contracts.base import DECODE_ERRORS, Message, encode
from sublet.contracts.owner_api import Denied
from sublet.contracts.stored import NewerRecord, check_version
from sublet.errors import SubletError, Unreachable

# Half of the broker's limit on a message.
PAGE_BYTES = 2**19

Reply = TypeVar("Reply", bound=Message)
_Item = TypeVar("_Item")


class Failure(Message, frozen=True):
    code: Literal["not_found", "bad_request", "unavailable", "forbidden", "too_fast", "no_room"]
    error: str


# What a handler returns. The bytes of a pair are sent after the reply.
Outcome: TypeAlias = Failure | Denied | Reply | tuple[Reply, bytes]


class Route(NamedTuple):
    kind: type["Request[Any]"]
    handler: Callable[[Any, Any], Any]
    admin: bool
    commit: bool


class Request(Message, Generic[Reply], frozen=True):
    """A request. `class GetJob(Request[Jobs])` is answered with `Jobs`, or else refused."""

    @classmethod
    def route(
        cls,
        handler: Callable[[Any, Self], Outcome[Reply] | Awaitable[Outcome[Reply]]],
        *,
        admin: bool = False,
        commit: bool = False,
    ) -> Route:
        """Name the handler. `admin` refuses other callers; `commit` holds the reply until the state is stored."""
        return Route(cls, handler, admin, commit)

    @classmethod
    def reply_type(cls) -> Any:
        return get_args(vars(cls)["__orig_bases__"][0])[0]

    def read_reply(self, data: bytes, reader: str = "this client") -> Reply | Failure:
        """Decode the reply. A refusal, and a reply that cannot be read, are returned as a `Failure`."""
        kinds = self.reply_type() | Failure | Denied
        try:
            check_version(data, kinds, "it")
            reply: Reply | Failure | Denied = msgspec.json.decode(data, type=kinds)
        except (NewerRecord, msgspec.ValidationError):
            return Failure("bad_request", f"the answer comes from a newer Sublet; upgrade {reader}")
        except DECODE_ERRORS:
            return Failure("unavailable", f"the answer is garbled; try again, or upgrade {reader}")
        return Failure("bad_request", reply.error) if isinstance(reply, Denied) else reply

    def next_page(self, page: Reply) -> Self | None:
        """The request for what follows this page, or None after the last. A paged request overrides this."""
        return None


def encode_request(request: object) -> bytes:
    try:
        return encode(request)
    except UnicodeEncodeError as error:
        raise SubletError(f"{error.object!a} has bytes that are not UTF-8; leave them out") from None


def unwrap(reply: Reply | Failure) -> Reply:
    """Return a reply, or raise a failure. One that may pass, like the limit on requests, is `Unreachable`."""
    if isinstance(reply, Failure):
        raise (Unreachable if reply.code in ("unavailable", "too_fast") else SubletError)(reply.error)
    return reply


async def all_pages(
    ask: Callable[[Request[Reply]], Awaitable[Reply]], request: Request[Reply]
) -> list[Reply]:
    pages = [await ask(request)]
    while following := request.next_page(pages[-1]):
        request = following
        pages.append(await ask(request))
    return pages


def fill_page(items: Iterable[_Item]) -> tuple[tuple[_Item, ...], bool]:
    """Take the items that fit in one message, and at least one. Also say whether any were left out."""
    page: list[_Item] = []
    size = 0
    for item in items:
        size += len(encode(item))
        if page and size > PAGE_BYTES:
            return tuple(page), True
        page.append(item)
    return tuple(page), False
