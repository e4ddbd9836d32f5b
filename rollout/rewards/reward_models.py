"""A run's reward models. Each takes a turn on the run's devices, and is off them in between."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rollout.config import TrainConfig
from rollout.errors import prefixed_errors
from rollout.rewards.classifier_actors import ClassifierInput, Classifiers
from rollout.types import Group
from rollout.workers.lifecycle import Supervisor
from rollout.workers.placement import Bundles
from rollout.workers.rollout_workers import RolloutWorkers


class RewardModels:
    """The policy's engines must be off the devices while it starts, and during each call."""

    def __init__(
        self, config: TrainConfig, bundles: Bundles, check_for_stop: Callable[[], None] = lambda: None
    ) -> None:
        self._config = config
        self.classifiers: Classifiers | None = None
        self.judges: RolloutWorkers | None = None
        restarts = config.recovery.restarts_per_step
        with self._closing_on_error():
            if config.classifier.path:
                self.classifiers = Classifiers(config, bundles, Supervisor(restarts, check_for_stop))
            if config.judge.path:
                with prefixed_errors("The judge: "):
                    self.judges = _start_judges(config, bundles, _JudgeSupervisor(restarts, check_for_stop))
                    self.judges.sleep(1)

    def classify(self, inputs: Sequence[ClassifierInput]) -> list[list[float]]:
        """The logits of each."""
        assert self.classifiers is not None
        with self._closing_on_error():
            return self.classifiers.logits(inputs)

    def judge(self, prompts: Sequence[Sequence[int]]) -> list[Group]:
        assert self.judges is not None
        with self._closing_on_error(), prefixed_errors("The judge: "):
            self.judges.wake_up()
            groups = self.judges.generate(prompts, self._config.judge.params(self._config.seed))
            self.judges.sleep(1)
            return groups

    def close(self) -> None:
        for model in (self.classifiers, self.judges):
            if model is not None:
                model.close()

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """The job then ends, and the trainers need the devices to save its last step."""
        try:
            yield
        except BaseException:
            self.close()
            raise


class _JudgeSupervisor(Supervisor):
    def restarting(self, cause: str) -> Any:
        return super().restarting(f"the judge's {cause}")


def _start_judges(config: TrainConfig, bundles: Bundles, supervisor: Supervisor) -> RolloutWorkers:
    judge = config.judge
    assert judge.path is not None
    # It shares the settings that describe the machine, and none that describe the policy.
    shared = "gpu_memory_utilization", "max_batch_size", "prefill_chunk_tokens", "backend", "poison_on_wake"
    return RolloutWorkers(
        judge.path,
        workers=config.workers,
        tensor_parallel=judge.tensor_parallel,
        placement_group=bundles,
        restarts=supervisor,
        engine_timeout_s=config.recovery.engine_timeout_s,
        start_timeout_s=config.recovery.start_timeout_s,
        device=config.device,
        dtype=judge.dtype,
        max_model_len=judge.max_model_len,
        images=False,
        **{name: value for name, value in config.engine.keywords().items() if name in shared},
    )
