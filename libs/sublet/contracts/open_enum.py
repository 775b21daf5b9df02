"""`Open[SomeLiteral]`: the type of a field to which a newer peer may give a value that this version lacks.

The type checker sees the `Literal`, so it checks what this version writes. The decoder takes any short text, so
code that reads such a field needs a default case.
"""

from typing import TYPE_CHECKING, Annotated, TypeVar, get_args

from msgspec import Meta

if TYPE_CHECKING:
    _T = TypeVar("_T")
    Open = Annotated[_T, "open"]
else:

    class Open:
        def __class_getitem__(cls, known):
            return Annotated[str, Meta(max_length=64, examples=list(get_args(known)))]
