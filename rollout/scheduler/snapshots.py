"""Recurrent states kept at page edges. A hybrid model can reuse a prefix only where one was kept."""

import hashlib
from collections import OrderedDict

import numpy as np


class Snapshots:
    def __init__(self, slots: range, page_size: int) -> None:
        self._free = list(slots)
        self._page_size = page_size
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._in_batch: set[int] = set()

    def begin_batch(self) -> None:
        self._in_batch.clear()

    def find(self, tokens: np.ndarray) -> tuple[int, int]:
        """The length of the longest prefix that has a state, and its slot. (0, 0) if none has."""
        digest, found = hashlib.sha256(), None
        for end in range(self._page_size, len(tokens) + 1, self._page_size):
            digest.update(tokens[end - self._page_size : end].tobytes())
            found = (end, key) if (key := digest.digest()) in self._slot_of else found
        return (found[0], self._use(found[1])) if found else (0, 0)

    def claim(self, tokens: np.ndarray) -> int | None:
        """A slot to write the state after `tokens` to, unless this batch needs them all."""
        key = hashlib.sha256(tokens.tobytes()).digest()
        if key in self._slot_of:
            return None
        if not self._free:
            oldest = next(iter(self._slot_of))
            if self._slot_of[oldest] in self._in_batch:
                return None
            self._free.append(self._slot_of.pop(oldest))
        self._slot_of[key] = self._free.pop()
        return self._use(key)

    def _use(self, key: bytes) -> int:
        self._slot_of.move_to_end(key)
        self._in_batch.add(self._slot_of[key])
        return self._slot_of[key]
