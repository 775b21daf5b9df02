"""What a worker gets in place of a global that cannot be pickled. Only a task that uses it fails."""

from pickle import PicklingError
from typing import NoReturn


class Unsent:
    def __init__(self, problem: str) -> None:
        vars(self)["_problem"] = problem

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise PicklingError(vars(self)["_problem"])

    __getattr__ = __setattr__ = __call__ = __getitem__ = __setitem__ = __iter__ = __next__ = _refuse
    __len__ = __enter__ = __exit__ = __eq__ = __hash__ = __repr__ = __reduce_ex__ = _refuse
