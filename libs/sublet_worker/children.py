"""Lets a task give the script's functions and classes to `multiprocessing`.

A forked child has them already. For any other, `multiprocessing` would run the script again, but the script may
be on another machine, be a notebook, or have no `__main__` guard. So the child gets the globals that the worker got.
"""

import pickle
import sys
from multiprocessing import spawn
from typing import Any

from sublet_worker import calls, script

# The child runs this as it unpickles its parent's first message, before `multiprocessing` has set its import path.
_IN_THE_CHILD = (
    "import sys; sys.path[:] = path; from sublet_worker.children import take_over; take_over(state)"
)
_standard_preparation = spawn.get_preparation_data


class _Script:
    def __reduce__(self) -> tuple[Any, ...]:
        names = {name: it for name, it in script.namespace().items() if name in ("__file__", "__package__")}
        state = pickle.dumps((sys.argv, names, script.received()))
        return exec, (_IN_THE_CHILD, {"path": sys.path, "state": state})


def _preparation(name: str) -> dict[str, Any]:
    data = {key: it for key, it in _standard_preparation(name).items() if not key.startswith("init_main")}
    return data | {"sublet_script": _Script()}


def hand_script_down() -> None:
    spawn.get_preparation_data = _preparation


def take_over(state: bytes) -> None:
    sys.argv[:], names, groups = pickle.loads(state)
    script.namespace().update(names)
    script.update(groups, calls.own_data)
    hand_script_down()
