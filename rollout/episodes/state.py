"""What rewards may read of an instance once its process has ended."""

import io
import pickle
from contextlib import suppress
from typing import Any

# The driver and the scorers cannot import a user's classes.
PLAIN_PACKAGES = {"builtins", "collections", "datetime", "decimal", "fractions", "numpy"}
MOST_BYTES = 2**20  # of one attribute, as every sample keeps a copy until its step ends


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        owner = value if callable(value) else type(value)
        if owner.__module__.partition(".")[0] not in PLAIN_PACKAGES:
            raise pickle.PicklingError
        return NotImplemented


def public_state(instance: object) -> dict[str, Any]:
    state = {}
    for name in dir(instance):
        with suppress(Exception):  # a property that raises, or a value that is not plain
            if not name.startswith("_") and not callable(value := getattr(instance, name)):
                _PlainPickler(pickled := io.BytesIO()).dump(value)
                if pickled.tell() <= MOST_BYTES:
                    state[name] = value
    return state
