"""Hypothesis strategies made from a contract's own schema, so that a field added later is covered too."""

import base64
import math
import sys

from hypothesis import strategies as st
from msgspec import inspect

_ODD_FLOATS = (5e-324, 1e-322, sys.float_info.min, 1e-9, 0.1, 0.5, 2.0**53, sys.float_info.max)
_ODD_TEXT = ("", " ", "{}", "\0", "\n", "%", "_", "-1", "²", "İ", "\U0010ffff", "1e999", "9" * 200)


def fields_of(kind, likely):
    """For each field, every JSON value that it admits. `likely` has values that chance would rarely find."""
    each = {it.encode_name: _values(it.type) for it in inspect.type_info(kind).fields}
    return each | {name: more | each[name] for name, more in likely.items()}


def json_of(kind, likely):
    """Objects with a few of the optional fields each. With more, nearly all would be refused for one of them."""
    each = fields_of(kind, likely)
    required = [it.encode_name for it in inspect.type_info(kind).fields if it.required]
    return st.lists(st.sampled_from([*each]), max_size=5).flatmap(
        lambda names: st.fixed_dictionaries({name: each[name] for name in (*required, *names)})
    )


def _values(info):
    match info:
        case inspect.UnionType():
            return st.one_of(_values(it) for it in info.types)
        case inspect.VarTupleType():
            items = _values(info.item_type)
            return st.lists(items, min_size=info.min_length or 0, max_size=info.max_length)
        case inspect.DictType():
            return st.dictionaries(_values(info.key_type), _values(info.value_type))
        case inspect.StructType():
            return json_of(info.cls, {})
        case inspect.IntType():
            return _with_extremes(st.integers, info, (0, 1, 2, 3, 2**31, 2**63, -(2**63), 10**400))
        case inspect.FloatType():
            return _with_extremes(st.floats, info, _ODD_FLOATS).filter(math.isfinite)
        case inspect.StrType():
            least, most = info.min_length or 0, info.max_length or 2**16
            odd = [it for it in (*_ODD_TEXT, "x" * most, "\x01" * most) if least <= len(it) <= most]
            return st.text(min_size=least, max_size=most) | st.sampled_from(odd)
        case inspect.BytesType():
            return st.binary().map(lambda it: base64.b64encode(it).decode())
        case inspect.LiteralType():
            return st.sampled_from(info.values)
        case inspect.BoolType():
            return st.booleans()
        case inspect.NoneType():
            return st.none()
    raise TypeError(f"there is no strategy for {info}")


def _with_extremes(numbers, info, odd):
    assert (info.gt, info.lt) == (None, None), "teach this module about open bounds"
    least, most = -math.inf if info.ge is None else info.ge, math.inf if info.le is None else info.le
    extremes = [it for it in (info.ge, info.le, *odd) if it is not None and least <= it <= most]
    return st.sampled_from(extremes) | numbers(info.ge, info.le)
