"""The training loop: the engines and the trainers take turns on the device."""

import logging
from collections.abc import Callable
from statistics import fmean

from rollout.cluster.engines import EnginesLost, Generation
from rollout.cluster.workers import Workers
from rollout.config import TrainConfig
from rollout.controller.checkpoints import RunState
from rollout.controller.run_folder import RunFolder
from rollout.engine.requests import derive_key
from rollout.errors import RolloutError, Stopped
from rollout.tasks.task import Problem, Task
from rollout.tracking.tracker import Tracker
from rollout.trainer import ScoredGroup
from rollout.types import Group, SamplingParams

logger = logging.getLogger(__name__)


class Controller:
    def __init__(
        self,
        config: TrainConfig,
        task: Task,
        workers: Workers,
        folder: RunFolder,
        tracker: Tracker,
        check_for_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.config = config
        self.task = task
        self.workers = workers
        self.folder = folder
        self.tracker = tracker
        self.check_for_stop = check_for_stop
        self.step = 0
        """The last step that was trained on, and so the version of the weights."""
        self._restarts = 0

    def run(self) -> None:
        try:
            self.begin()
            while self.step < self.config.steps:
                self.take_step()
        except Stopped:
            if self.step > 0 and self.step not in self.folder.checkpoints.steps():
                self.hand_over_to_trainers()
                self.save()
            raise

    def take_step(self) -> None:
        groups = self.roll_out(self.step + 1)
        self.hand_over_to_trainers()
        with self.tracker.phase("train"):
            self.tracker.add(self.workers.train(groups))
        self.step += 1
        if self.config.checkpoint.is_due(self.step, self.config.steps):
            self.save()
        self.check_for_stop()
        self.hand_over_to_engines()
        self.end_step()

    def hand_over_to_engines(self) -> None:
        while not self.survives(self._wake_and_sync):
            pass

    def _wake_and_sync(self) -> None:
        with self.tracker.phase("switch"):
            self.workers.wake_up("weights")
        with self.tracker.phase("sync"):
            self.workers.sync_weights(version=self.step)
        with self.tracker.phase("switch"):
            self.workers.offload_trainers()
            self.workers.wake_up("kv_cache")
        with self.tracker.phase("guard"):
            self.workers.verify_weights()

    def hand_over_to_trainers(self) -> None:
        with self.tracker.phase("switch"):
            self.survives(self.workers.sleep)
            self.workers.reload_trainers()

    def generate(self, prompts: list[list[int]], params: list[SamplingParams]) -> list[Group]:
        generation = Generation(prompts, params, self.config.workers)
        while not self.survives(lambda: self.workers.engines.generate(generation, self.check_for_stop)):
            self.hand_over_to_engines()
        return generation.groups()

    def survives(self, action: Callable[[], None]) -> bool:
        """False if engines were lost. They are then replaced, and the trainers have the device."""
        try:
            action()
            return True
        except EnginesLost as lost:
            self._restarts += 1
            if self._restarts > self.config.recovery.restarts_per_step:
                raise RolloutError(
                    f"Giving up after {self._restarts - 1} restarts in one step: {lost}. "
                    "Run `rollout doctor`, then "
                    f"start the job again with output_dir={self.folder.path} to resume."
                ) from None
            logger.warning("Restarting, as %s.", lost)
        with self.tracker.phase("recover"):
            self.survives(self.workers.replace_lost_engines)
        return False

    def begin(self) -> None:
        if resumed := self.folder.resumed:
            self.workers.load(self.folder.checkpoints.path(resumed.step))
            self.step = resumed.step
        self.hand_over_to_engines()
        if not self.folder.last_step_is_recorded:
            self.tracker.add(resumed.metrics if resumed else {})
            self.end_step()

    def end_step(self) -> None:
        if self.step == 0 or self.config.validation.is_due(self.step, self.config.steps):
            self.validate()
        self.tracker.end_step(self.step)
        self._restarts = 0

    def save(self) -> None:
        config = self.config
        state = RunState(self.step, config.seed, self.step * config.prompts_per_step, self.tracker.results())
        with self.tracker.phase("save"), self.folder.checkpoints.writing(state) as folder:
            self.workers.save(folder)

    def roll_out(self, step: int) -> list[ScoredGroup]:
        config = self.config
        problems = self.task.problems_for(step, config.prompts_per_step, config.seed)
        # A seed per group: its samples are new at each step, and the same on any worker.
        params = [
            config.sampling.params(seed=derive_key(config.seed, step, index))
            for index in range(len(problems))
        ]
        with self.tracker.phase("generate"):
            groups = self.generate([problem.prompt_ids.tolist() for problem in problems], params)
        with self.tracker.phase("score"):
            return self.score(problems, groups, prefix="")

    def validate(self) -> None:
        problems = self.task.val
        greedy = self.config.sampling.params(n=1, temperature=0)
        with self.tracker.phase("validate"):
            groups = self.generate(
                [problem.prompt_ids.tolist() for problem in problems], [greedy] * len(problems)
            )
            self.score(problems, groups, prefix="val/")

    def score(self, problems: list[Problem], groups: list[Group], prefix: str) -> list[ScoredGroup]:
        """Samples that ended in an error are counted and left out: a reward for them would be a guess."""
        scored = []
        for problem, group in zip(problems, groups, strict=True):
            if sound := [sample for sample in group.samples if sample.finish_reason != "error"]:
                rewards = [self.task.reward(sample.text, problem.example.answer or "") for sample in sound]
                scored.append(ScoredGroup(group.prompt_ids, sound, rewards))
        samples = [sample for group in scored for sample in group.samples]
        if not samples:
            raise RolloutError(
                "Every sample met logits that are not finite, so the weights have diverged or overflowed. "
                "Lower trainer.learning_rate, or use bfloat16 in place of float16."
            )
        metrics = {
            "reward/mean": fmean(reward for group in scored for reward in group.rewards),
            "response/length_mean": fmean(len(sample.token_ids) for sample in samples),
            "response/truncated_fraction": fmean(sample.finish_reason == "length" for sample in samples),
            "response/errors": sum(len(group.samples) for group in groups) - len(samples),
        }
        self.tracker.add({prefix + name: value for name, value in metrics.items()})
        return scored
