"""The engine actors of a run. A replica is those that share one copy of the model, and is replaced whole."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import ray

from rollout.cluster.actors import EngineActor
from rollout.cluster.calls import Failure, answers, successes
from rollout.cluster.placement import Placement
from rollout.cluster.rendezvous import Rendezvous
from rollout.cluster.routing import balance
from rollout.config import TrainConfig
from rollout.types import Group, SamplingParams
from rollout.weights.layout import Layout

LEAVE_TIMEOUT_S = 5.0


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
        replicas: Sequence[range],
        on_group: Callable[[int, Group], None],
    ) -> None:
        self._on_group = on_group
        self._prompts = prompts
        self._params = params
        costs = [len(prompt) + each.n * each.max_tokens for prompt, each in zip(prompts, params, strict=True)]
        shares = zip(replicas, balance(costs, len(replicas)), strict=True)
        self._shares = {replica: share for replica, share in shares if share}
        self._groups: dict[int, Group] = {}

    def unfinished(self) -> dict[int, tuple[list[list[int]], list[SamplingParams]]]:
        return {
            rank: ([self._prompts[index] for index in share], [self._params[index] for index in share])
            for replica, share in self._shares.items()
            for rank in replica
        }

    def receive(self, replica: range, ended: Mapping[int, Group], has_more: bool) -> None:
        for place, group in ended.items():
            index = self._shares[replica][place]
            self._groups[index] = group
            self._on_group(index, group)
        if not has_more:
            del self._shares[replica]

    def groups(self) -> list[Group]:
        return [self._groups[index] for index in range(len(self._prompts))]


class Engines:
    def __init__(
        self, config: TrainConfig, placement: Placement, while_waiting: Callable[[], None] = lambda: None
    ) -> None:
        self._while_waiting = while_waiting
        self.actors = [placement.start_actor(EngineActor, rank) for rank in range(config.workers)]
        size = config.tensor_parallel
        self.replicas = [range(first, first + size) for first in range(0, config.workers, size)]
        self.lost: dict[int, str] = {}
        self._placement = placement
        self._recovery = config.recovery
        self.timeout_s = config.recovery.engine_timeout_s

    def call(self, method: str, *arguments: Any) -> dict[int, Any]:
        return self.call_each(method, dict.fromkeys(range(len(self.actors)), arguments))

    def call_each(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]], starting: bool = False
    ) -> dict[int, Any]:
        results = self._try_each(method, arguments, starting)
        self._require_none_lost()
        return results

    def collect(self, method: str, calls: Mapping[int, Any], waited_s: float) -> dict[int, Any]:
        """The results of calls that were made `waited_s` ago."""
        results = self._results(method, calls, "engine_timeout_s", waited_s)
        self._require_none_lost()
        return results

    def generate(self, generation: Generation, between_slices: Callable[[], None]) -> None:
        """In slices of about a second, so that a stall shows however long the generation is."""
        running = self._try_each("begin_generation", generation.unfinished())
        while running:
            between_slices()
            results = self._try_each("continue_generation", dict.fromkeys(running, ()))
            running = {rank: None for rank, (_, has_more) in results.items() if has_more}
            for replica in self.replicas:
                if replica[0] in results:
                    generation.receive(replica, *results[replica[0]])
        self._require_none_lost()

    def start_asleep(self, config: TrainConfig, ranks: Collection[int]) -> dict[int, Layout]:
        meeting_points: dict[int, Rendezvous] = {}
        for replica in self.replicas:
            if len(replica) > 1 and replica[0] in ranks:
                nodes = set(self.call_each("node", dict.fromkeys(replica, ())).values())
                [place] = self.call_each(
                    "host_rendezvous", {replica[0]: (len(replica), len(nodes) == 1)}
                ).values()
                meeting_points |= dict.fromkeys(replica, place)
        arguments = {rank: (config, rank, meeting_points.get(rank)) for rank in ranks}
        return self.call_each("start_asleep", arguments, starting=True)

    def lose(self, rank: int, reason: str) -> None:
        [replica] = (each for each in self.replicas if rank in each)
        self.lost = dict.fromkeys(replica, "lost a rank that it works with") | self.lost | {rank: reason}

    def leave_device(self) -> None:
        """Whatever state they are in: one that does not go to sleep at once is killed."""
        calls = {
            rank: actor.sleep.remote(2) for rank, actor in enumerate(self.actors) if rank not in self.lost
        }
        for rank in calls.keys() - successes(calls, LEAVE_TIMEOUT_S):
            self.lose(rank, "did not go to sleep")
        for rank in self.lost:
            ray.kill(self.actors[rank])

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
        return self._results(method, calls, "start_timeout_s" if starting else "engine_timeout_s")

    def _results(
        self, method: str, calls: Mapping[int, Any], setting: str, waited_s: float = 0
    ) -> dict[int, Any]:
        timeout_s = getattr(self._recovery, setting)
        results = dict(answers(calls, timeout_s, f"recovery.{setting}", -waited_s, self._while_waiting))
        for rank, result in results.items():
            if isinstance(result, Failure):
                self.lose(rank, f"{result.reason}, in {method}")
        return {rank: each for rank, each in results.items() if rank not in self.lost}

    def _require_none_lost(self) -> None:
        if self.lost:
            raise EnginesLost(
                "; ".join(f"engine {rank} {reason}" for rank, reason in sorted(self.lost.items()))
            )
