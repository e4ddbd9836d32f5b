"""The experts that each cached token used. It is kept by page, so a reused prefix brings its own."""

import numpy as np

from rollout.ops.batches import PrefillBatch


class ExpertLog:
    def __init__(self, last_page: int, page_size: int, shape: tuple[int, int]) -> None:
        self._page_size = page_size
        self._experts = np.zeros((last_page + 1, page_size, *shape), np.int16)

    def write_prefill(self, batch: PrefillBatch, experts: np.ndarray) -> None:
        first = 0
        for chunk in batch.chunks:
            positions = np.arange(chunk.start, chunk.end)
            self.write(
                chunk.pages[positions // self._page_size], positions, experts[first : first + len(positions)]
            )
            first += len(positions)
        for source, destination in batch.page_copies:
            self._experts[destination] = self._experts[source]

    def write(self, pages: np.ndarray, positions: np.ndarray, experts: np.ndarray) -> None:
        self._experts[pages, positions % self._page_size] = experts

    def extended(self, known: np.ndarray | None, pages: np.ndarray, length: int) -> np.ndarray:
        """What is `known` stays: a later prefill may round otherwise than the pass that drew the token."""
        known = self._experts[0, :0] if known is None else known
        positions = np.arange(len(known), length)
        return np.concatenate(
            [known, self._experts[pages[positions // self._page_size], positions % self._page_size]]
        )
