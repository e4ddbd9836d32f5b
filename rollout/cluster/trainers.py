"""The trainer actors of a run. They hold its only copy of the state, so losing one ends the job."""

from collections.abc import Callable, Sequence
from typing import Any

from rollout.cluster.actors import TrainerActor
from rollout.cluster.calls import Failure, answers
from rollout.cluster.placement import Placement
from rollout.config import TrainConfig
from rollout.errors import RolloutError


class Trainers:
    def __init__(self, config: TrainConfig, placement: Placement) -> None:
        self.actors = [placement.start_actor(TrainerActor, rank) for rank in range(config.workers)]
        self._config = config

    def start(self) -> None:
        config = self._config
        on_one_node = len(set(self.call("node"))) == 1
        [rendezvous] = self.call_each("host_rendezvous", [(config.workers, on_one_node)])
        self.call_each("start", [(config, rank, rendezvous) for rank in range(config.workers)])

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return self.begin(method, [arguments] * len(self.actors))()

    def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self.begin(method, arguments)()

    def begin(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Callable[[], list[Any]]:
        """Call the first `len(arguments)` ranks, and return a function that waits for their results."""
        calls = {
            rank: getattr(self.actors[rank], method).remote(*each) for rank, each in enumerate(arguments)
        }

        def wait() -> list[Any]:
            results = {}
            for rank, result in answers(
                calls, self._config.recovery.trainer_timeout_s, "recovery.trainer_timeout_s"
            ):
                if isinstance(result, Failure):  # at once: the other ranks may be waiting for this one
                    raise RolloutError(
                        f"Trainer {rank} {result.reason}, in {method}. Start the job again with "
                        f"output_dir={self._config.output_dir} to resume from its last checkpoint."
                    )
                results[rank] = result
            return [results[rank] for rank in calls]

        return wait
