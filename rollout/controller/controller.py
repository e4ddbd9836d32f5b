"""The training loop: the engines and the trainers take turns on the device."""

from statistics import fmean

from rollout.cluster.workers import Workers
from rollout.config import TrainConfig
from rollout.controller.run_folder import RunFolder
from rollout.engine.requests import derive_key
from rollout.errors import RolloutError
from rollout.tasks.task import Problem, Task
from rollout.tracking.tracker import Tracker
from rollout.trainer import ScoredGroup
from rollout.types import Group


class Controller:
    def __init__(
        self, config: TrainConfig, task: Task, workers: Workers, folder: RunFolder, tracker: Tracker
    ) -> None:
        self.config = config
        self.task = task
        self.workers = workers
        self.folder = folder
        self.tracker = tracker

    def run(self) -> None:
        self.hand_over_to_engines()
        self.validate()
        self.tracker.end_step(0)
        for step in range(1, self.config.steps + 1):
            self.take_step(step)

    def take_step(self, step: int) -> None:
        config = self.config
        groups = self.roll_out(step)
        self.hand_over_to_trainers()
        with self.tracker.phase("train"):
            self.tracker.add(self.workers.train(groups))
        if config.checkpoint.is_due(step, config.steps):
            with self.tracker.phase("save"), self.folder.writing_checkpoint(step) as folder:
                self.workers.save(folder)
        self.hand_over_to_engines()
        if config.validation.is_due(step, config.steps):
            self.validate()
        self.tracker.end_step(step)

    def hand_over_to_engines(self) -> None:
        with self.tracker.phase("switch"):
            self.workers.wake_up("weights")
        with self.tracker.phase("sync"):
            self.workers.sync_weights()
        with self.tracker.phase("switch"):
            self.workers.offload_trainers()
            self.workers.wake_up("kv_cache")

    def hand_over_to_trainers(self) -> None:
        with self.tracker.phase("switch"):
            self.workers.sleep()
            self.workers.reload_trainers()

    def roll_out(self, step: int) -> list[ScoredGroup]:
        config = self.config
        problems = self.task.problems_for(step, config.prompts_per_step, config.seed)
        # A seed per group: its samples are new at each step, and the same on any worker.
        params = [
            config.sampling.params(seed=derive_key(config.seed, step, index))
            for index in range(len(problems))
        ]
        with self.tracker.phase("generate"):
            groups = self.workers.generate([problem.prompt_ids for problem in problems], params)
        with self.tracker.phase("score"):
            return self.score(problems, groups, prefix="")

    def validate(self) -> None:
        problems = self.task.val
        greedy = self.config.sampling.params(n=1, temperature=0)
        with self.tracker.phase("validate"):
            groups = self.workers.generate(
                [problem.prompt_ids for problem in problems], [greedy] * len(problems)
            )
            self.score(problems, groups, prefix="val/")

    def score(self, problems: list[Problem], groups: list[Group], prefix: str) -> list[ScoredGroup]:
        """Samples that ended in an error are counted and left out: a reward for them would be a guess."""
        scored = []
        for problem, group in zip(problems, groups, strict=True):
            if sound := [sample for sample in group.samples if sample.finish_reason != "error"]:
                rewards = [self.task.reward(sample.text, problem.example.answer) for sample in sound]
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
