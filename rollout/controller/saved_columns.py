"""A row's columns as a saved sample holds them. A test suite can be megabytes, and a step has many rows."""

import math
from collections.abc import Mapping
from typing import Any

from rollout.redaction.secret_values import mask

MOST_CHARACTERS = 500  # of a column, roughly
ITEM_CHARACTERS = 4  # what an item costs beside its text, so that a list of empty ones ends too


def saved_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    return {str(name): _Budget().shortened(value) for name, value in row.items()}


class _Budget:
    def __init__(self) -> None:
        self._left = MOST_CHARACTERS

    def shortened(self, value: Any) -> Any:
        """In JSON's types, with a note in place of what is left out."""
        self._left -= ITEM_CHARACTERS
        if isinstance(value, Mapping):
            pairs = {self._text(str(key)): self.shortened(value[key]) for key in value if self._left > 0}
            return pairs | ({"...": f"{len(value) - len(pairs)} more"} if len(pairs) < len(value) else {})
        if isinstance(value, list | tuple):
            items = [self.shortened(item) for item in value[:MOST_CHARACTERS] if self._left > 0]
            return items + ([f"... {len(value) - len(items)} more"] if len(items) < len(value) else [])
        if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return value
        return self._text(str(value))

    def _text(self, text: str) -> str:
        room = max(self._left, 40)  # a short text is worth more whole
        self._left -= len(text)
        if len(text) <= room:
            return text
        # Masked first, as half of a key would not be found afterwards.
        return f"{mask(text)[:room]}... {len(text) - room} more characters"
