"""Single samples that join and leave a running engine, for episodes and partial rollouts."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from rollout.engine.engine import Engine
from rollout.types import Group, Sample, SamplingParams

SLICE_STEPS = 16  # not a time, on which tensor-parallel ranks, or two runs, would not agree


@dataclass(frozen=True)
class Turn:
    key: Hashable
    prompt_ids: list[int]
    params: SamplingParams
    sample_number: int
    begun: Sample | None
    """What it had drawn when it was paused."""


Ended = list[tuple[Hashable, Sample]]


def slice_of_steps(engine: Engine) -> Iterator[dict[int, Group]]:
    """What each step ends. A prefill can be slow, so it is the last."""
    prefilled = engine.counters.prefilled_tokens
    for _ in range(SLICE_STEPS):
        yield engine.step()
        if not engine.has_requests or engine.counters.prefilled_tokens > prefilled:
            break


class TurnRunner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._keys: dict[int, Hashable] = {}

    def run_slice(self, turns: Iterable[Turn]) -> Ended:
        for turn in turns:
            begun = [turn.begun] if turn.begun else None
            request = self._engine.submit(
                turn.prompt_ids, turn.params, first_sample=turn.sample_number, begun=begun
            )
            self._keys[request] = turn.key
        return [each for groups in slice_of_steps(self._engine) for each in self._turns_among(groups)]

    def pause(self) -> Ended:
        """Every turn comes back with what it has drawn."""
        for request in self._keys:
            self._engine.abort(request)
        return self._turns_among(self._engine.step()) if self._keys else []

    def _turns_among(self, groups: dict[int, Group]) -> Ended:
        return [(self._keys.pop(key), group.samples[0]) for key, group in groups.items() if key in self._keys]
