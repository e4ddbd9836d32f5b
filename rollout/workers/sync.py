"""The checked weight sync, at the engine's end. Worker actors and in-process adapters both use it."""

from collections.abc import Iterable

import torch

from rollout.engine.engine import Engine
from rollout.errors import RolloutError, list_some
from rollout.memory.checksums import differing
from rollout.weights.layout import SentChecksums


class CheckedSync:
    """Updates an engine, and holds it to checksums that were taken from the sender's own tensors."""

    def __init__(self, engine: Engine, rank: int) -> None:
        self._engine = engine
        self._rank = rank
        self._expected: dict[str, int] = {}

    def begin(self) -> None:
        """A sender in another process is drained into `update`, and gives its checksums to `commit`."""
        self.update = self._engine.begin_update()
        self._written = SentChecksums(self._engine.layout)

    def write(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """For a sender in this process."""
        self.update.write_all(self._written.passing(named_tensors))

    def written(self) -> dict[str, int]:
        return self._written.result()

    def commit(self, version: int | None = None, sent: dict[str, int] | None = None) -> None:
        self.update.commit(version)
        sent = self.written() if sent is None else sent
        self._expected = self._engine.layout.checksums_after(self._expected, sent)

    def verify(self) -> None:
        """Call it once the engine is awake, so that a fault in the wake shows too."""
        if wrong := differing(self._expected, self._engine.weight_checksums()):
            raise RolloutError(
                f"After the sync and the wake, engine {self._rank} does not hold the trainer's weights: "
                f"{len(wrong)} of {len(self._expected)} checksums differ ({list_some(wrong)}). Nothing was "
                "generated with them. Run `rollout doctor`, and try sync.transport=shared_memory."
            )
