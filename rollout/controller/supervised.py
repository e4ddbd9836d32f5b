"""Supervised fine-tuning: each step learns the targets of the next rows."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

from rollout.controller.job import Job
from rollout.controller.sampler import Sampler
from rollout.controller.validation import validate
from rollout.data.prompts import Problem
from rollout.images.marks import images_in
from rollout.policy.policy import Policy
from rollout.tracking.tracker import Tracker
from rollout.training.algorithm.losses import CROSS_ENTROPY
from rollout.training.sequences import TokenSequence


class Supervised:
    def __init__(self, job: Job, policy: Policy, tracker: Tracker) -> None:
        self._config, self._task, self._policy, self._tracker = job.config, job.task, policy, tracker
        self._sampler = Sampler(job, policy.engines, tracker) if job.task.rewards else None
        self.prompts_used = 0

    def train(self, step: int) -> None:
        problems = self._task.problems_after(
            self.prompts_used, self._config.prompts_per_step, self._config.seed
        )
        with self._tracker.phase("train"):
            self._policy.forward_backward(map(_sequence, problems), CROSS_ENTROPY)
            self._tracker.add(self._policy.optim_step())
        self.prompts_used += len(problems)
        self._tracker.add({"data/epoch": self.prompts_used / len(self._task.train)})

    def get_ready(self) -> None:
        """The trainers keep the device."""

    def validate(self, step: int) -> None:
        # Rows that count under the same names are evaluated together, and so each only once.
        parts: defaultdict[tuple[str, ...], list[TokenSequence]] = defaultdict(list)
        for problem in self._task.val:
            parts[tuple(problem.set_names)].append(_sequence(problem))
        results: defaultdict[str, list[dict[str, float]]] = defaultdict(list)
        with self._tracker.phase("val_loss"):
            for names, rows in parts.items():
                result = self._policy.evaluate(rows, CROSS_ENTROPY)
                for key in ("val/loss", *(f"val/{name}/loss" for name in names)):
                    results[key].append(result)
        for key, own in results.items():
            self._tracker.add({key: fmean([each["loss"] for each in own], [each["tokens"] for each in own])})
        if self._sampler:
            validate(self._config, self._task, self._sampler, self._tracker, step)

    def save(self, checkpoint: Path) -> None:
        """Its place in the data is `prompts_used`, which the controller saves."""

    def load(self, checkpoint: Path, prompts_used: int, with_open_groups: bool) -> None:
        self.prompts_used = prompts_used


def describe_targets(problems: list[Problem], rows_trained: int) -> str:
    masks = [problem.tokens.loss_mask for problem in problems if problem.tokens]
    targets, tokens = sum(int(mask.sum()) for mask in masks), sum(map(len, masks))
    return (
        f"{targets} of their {tokens} tokens are targets. "
        f"The run's steps make {rows_trained / len(problems):.3g} passes over them."
    )


def _sequence(problem: Problem) -> TokenSequence:
    assert problem.tokens is not None
    example = problem.example
    return TokenSequence(
        *problem.tokens, temperature=1.0, images=images_in(example.with_reference), origin=example.origin
    )
