"""The trainer actors of a run. They hold its only copy of the state, so losing one ends the job."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from rollout.cluster.actors import TrainerActor
from rollout.cluster.calls import Failure, answers, successes
from rollout.cluster.placement import Placement
from rollout.cluster.ray_internals import ClusterFlag
from rollout.config import TrainConfig
from rollout.errors import RolloutError, Stopped, list_some
from rollout.trainer import ScoredGroup, StepAbandoned

IDLE_TIMEOUT_S = 30.0


class Trainers:
    def __init__(self, config: TrainConfig, placement: Placement) -> None:
        self.actors = [placement.start_actor(TrainerActor, rank) for rank in range(config.workers)]
        self._config = config
        self._stop = ClusterFlag(f"stop {placement.group.id.hex()}")

    def start(self) -> None:
        config = self._config
        on_one_node = len(set(self.call("node"))) == 1
        [rendezvous] = self.call_each("host_rendezvous", [(config.workers, on_one_node)])
        self.call_each("start", [(config, rank, rendezvous, self._stop) for rank in range(config.workers)])

    def train(self, shares: list[list[ScoredGroup]], check_for_stop: Callable[[], None]) -> dict[str, float]:
        """A step that ends within its grace after a stop is returned like any other."""
        wait = self.begin("train", [(share,) for share in shares])
        try:
            return wait(check_for_stop)[0]
        except Stopped as stop:
            grace_ends = time.monotonic() + self._config.recovery.stop_grace_s

            def stop_after_grace() -> None:
                if time.monotonic() >= grace_ends:
                    self._stop.set()

            try:
                return wait(stop_after_grace)[0]
            except StepAbandoned:
                raise stop from None
            finally:
                self._stop.clear()

    def require_idle(self) -> None:
        """A rank whose peer failed alone is left waiting for it in a collective."""
        calls = {rank: actor.node.remote() for rank, actor in enumerate(self.actors)}
        if silent := sorted(calls.keys() - successes(calls, IDLE_TIMEOUT_S)):
            raise RolloutError(
                f"Part of the weights is with trainer {list_some(map(str, silent))}, out of reach."
            )

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return self.begin(method, [arguments] * len(self.actors))()

    def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self.begin(method, arguments)()

    def begin(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Callable[..., list[Any]]:
        """Call the first `len(arguments)` ranks, and return a function that waits for their results."""
        calls = {
            rank: getattr(self.actors[rank], method).remote(*each) for rank, each in enumerate(arguments)
        }
        timeout_s, setting = self._config.recovery.trainer_timeout_s, "recovery.trainer_timeout_s"

        def wait(while_waiting: Callable[[], None] = lambda: None) -> list[Any]:
            results = {}
            for rank, result in answers(calls, timeout_s, setting, while_waiting=while_waiting):
                if isinstance(result, Failure):  # at once: the other ranks may be waiting for this one
                    raise RolloutError(f"Trainer {rank} {result.reason}, in {method}.")
                results[rank] = result
            return [results[rank] for rank in calls]

        return wait
