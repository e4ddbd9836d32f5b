"""The engine actors of a run. Each stands alone, so one that is lost can be replaced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray

from rollout.cluster.actors import EngineActor
from rollout.cluster.calls import Failure, answers
from rollout.cluster.placement import Placement
from rollout.cluster.routing import balance
from rollout.config import TrainConfig
from rollout.types import Group, SamplingParams


class EnginesLost(Exception):
    """`Workers.replace_lost_engines` must come next."""


class Generation:
    """A step's groups, dealt out to the engines. A share counts only once all of it is back.

    `on_group` hears of each group as it ends, and again if its share has to be redone.
    """

    def __init__(
        self,
        prompts: Sequence[list[int]],
        params: Sequence[SamplingParams],
        workers: int,
        on_group: Callable[[int, Group], None],
    ) -> None:
        self._on_group = on_group
        self._prompts = prompts
        self._params = params
        costs = [len(prompt) + each.n * each.max_tokens for prompt, each in zip(prompts, params, strict=True)]
        self._shares = {rank: share for rank, share in enumerate(balance(costs, workers)) if share}
        self._groups: dict[int, Group] = {}

    def unfinished(self) -> dict[int, tuple[list[list[int]], list[SamplingParams]]]:
        return {
            rank: ([self._prompts[index] for index in share], [self._params[index] for index in share])
            for rank, share in self._shares.items()
        }

    def receive(self, rank: int, ended: Mapping[int, Group], has_more: bool) -> None:
        for place, group in ended.items():
            index = self._shares[rank][place]
            self._groups[index] = group
            self._on_group(index, group)
        if not has_more:
            del self._shares[rank]

    def groups(self) -> list[Group]:
        return [self._groups[index] for index in range(len(self._prompts))]


class Engines:
    def __init__(self, config: TrainConfig, placement: Placement) -> None:
        self.actors = [placement.start_actor(EngineActor, rank) for rank in range(config.workers)]
        self.lost: dict[int, str] = {}
        self._placement = placement
        self._recovery = config.recovery

    def call(self, method: str, *arguments: Any) -> dict[int, Any]:
        return self.call_each(method, dict.fromkeys(range(len(self.actors)), arguments))

    def call_each(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]], starting: bool = False
    ) -> dict[int, Any]:
        results = self._try_each(method, arguments, starting)
        self._require_none_lost()
        return results

    def generate(self, generation: Generation, between_slices: Callable[[], None]) -> None:
        """In slices of about a second, so that a stall shows however long the generation is."""
        running = self._try_each("begin_generation", generation.unfinished())
        while running:
            between_slices()
            results = self._try_each("continue_generation", dict.fromkeys(running, ()))
            running = {rank: None for rank, (_, has_more) in results.items() if has_more}
            for rank, (ended, has_more) in results.items():
                generation.receive(rank, ended, has_more)
        self._require_none_lost()

    def respawn_lost(self) -> list[int]:
        """Ray starts each new process only once the old one has gone and given up its place."""
        ranks = sorted(self.lost)
        for rank in ranks:
            ray.kill(self.actors[rank])
            self.actors[rank] = self._placement.start_actor(EngineActor, rank)
        self.lost = {}
        return ranks

    def _try_each(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]], starting: bool = False
    ) -> dict[int, Any]:
        calls = {rank: getattr(self.actors[rank], method).remote(*each) for rank, each in arguments.items()}
        setting = "start_timeout_s" if starting else "engine_timeout_s"
        results = dict(answers(calls, getattr(self._recovery, setting), f"recovery.{setting}"))
        self.lost |= {
            rank: f"{each.reason}, in {method}" for rank, each in results.items() if isinstance(each, Failure)
        }
        return {rank: each for rank, each in results.items() if rank not in self.lost}

    def _require_none_lost(self) -> None:
        if self.lost:
            raise EnginesLost(
                "; ".join(f"engine {rank} {reason}" for rank, reason in sorted(self.lost.items()))
            )
