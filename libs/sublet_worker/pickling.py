"""The pickler that both ends use. It sends the script's top-level functions and classes by name."""

import functools
import io
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from sublet_worker import script

_Cached = type(functools.cache(len))


def _code_with_filename(
    filename: str, make: Callable[..., CodeType], arguments: tuple[object, ...]
) -> CodeType:
    return make(*arguments).replace(co_filename=filename)


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _is_named(value: Any) -> bool:
    """Whether the name that a function or a class bears leads to it."""
    found: object = sys.modules.get(value.__module__)
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also keeps the name of a function's file, which cloudpickle drops and tracebacks need."""

    def by_name(self, name: str) -> bool:
        """Whether the other end will have the script's definition of this name."""
        return name in script.versions

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:
            return _code_with_filename, (value.co_filename, *self.dispatch_table[CodeType](value))
        if kind is FunctionType or kind is _Cached or issubclass(kind, type):
            in_script = getattr(value, "__module__", None) == "__main__"
            if in_script and _is_named(value) and self.by_name(value.__qualname__.partition(".")[0]):
                return script.find, (value.__qualname__,)
            if kind is _Cached and (in_script or not _is_named(value)):
                state = {name: it for name, it in vars(value).items() if name != "cache_parameters"}
                return _cached, (value.__wrapped__, value.cache_parameters()), state
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
