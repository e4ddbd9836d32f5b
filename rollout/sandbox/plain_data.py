"""Values as JSON. Whoever wrote it, what is read back has only Python's own types, with their own `==`."""

import json
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any


def by_name(*named: Any) -> dict[str, Any]:
    return {each.__name__: each for each in named}


_COLLECTIONS = by_name(list, tuple, set, frozenset, deque, bytes, bytearray)
_MAPPINGS = by_name(Counter, OrderedDict, dict)  # a subclass stands before its base
_WRITTEN = by_name(complex, Decimal, Fraction)


class NotPlain(Exception):
    """A value that is not data."""


def _refuse(value: Any) -> Any:
    raise NotPlain(f"a {type(value).__name__} is not plain data")


def dumps(value: Any, number_of: Callable[[Any], int] = _refuse) -> bytes:
    """One line. Any other object is sent as the number that `number_of` gives it."""

    def tagged(value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > 64:  # Python limits the digits of a decimal
            return ["int", hex(value)]
        if value is None or isinstance(value, int | float | str):
            return value
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return [name, [tagged(item) for item in value]]
        for name, kind in _MAPPINGS.items():
            if isinstance(value, kind):
                return [name, [[tagged(key), tagged(item)] for key, item in value.items()]]
        for name, kind in _WRITTEN.items():
            if isinstance(value, kind):
                return [name, str(value)]
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic | numpy.ndarray):
            return ["ndarray", tagged(value.tolist())] if value.ndim else tagged(value.item())
        return ["object", number_of(value)]

    return json.dumps(tagged(value)).encode() + b"\n"


def loads(line: bytes, object_of: Callable[[int], Any] = _refuse) -> Any:
    def untagged(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        name, content = value
        if name in _COLLECTIONS:
            return _COLLECTIONS[name](map(untagged, content))
        if name in _MAPPINGS:
            return _MAPPINGS[name]({untagged(key): untagged(item) for key, item in content})
        if name in _WRITTEN:
            return _WRITTEN[name](content)
        if name == "int":
            return int(content, 16)
        if name == "ndarray":
            import numpy

            return numpy.array(untagged(content))
        return object_of(int(content))

    return untagged(json.loads(line))
