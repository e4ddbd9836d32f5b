"""Gives the controller its next scored batch. It keeps the place in the data, and the unfinished groups."""

import logging
from pathlib import Path

from rollout.config import TrainConfig
from rollout.controller.metrics import cache_metrics, draft_metrics
from rollout.controller.open_groups import EpisodeGroup
from rollout.controller.planning import distinct_rewards
from rollout.controller.sampler import Sampler
from rollout.controller.solved_prompts import SolvedPrompts
from rollout.controller.stored_groups import as_resumed, read_groups, write_groups
from rollout.controller.task import Task
from rollout.data.prompts import Problem
from rollout.engine.requests import derive_key
from rollout.episodes.episode import Episode
from rollout.errors import RolloutError
from rollout.tracking.tracker import Tracker

logger = logging.getLogger(__name__)


class Collector:
    def __init__(self, config: TrainConfig, task: Task, sampler: Sampler, tracker: Tracker) -> None:
        self.prompts_used = 0
        """How far the run is in its order of rows. Those that were passed over count too."""
        self.drawn: dict[int, EpisodeGroup] = {}
        """All that were scored for the last batch, by their numbers, including those that it leaves out."""
        self._config = config
        self._task = task
        self._sampler = sampler
        self._tracker = tracker
        self._prompts_drawn = 0
        """By the step under way. They count as used only once it has been trained on."""
        self._prompts_skipped = 0
        self._solved = SolvedPrompts(task, config.prompts_per_step) if config.data.drop_solved else None
        self._open = sampler.training_groups
        self._carried: dict[int, EpisodeGroup] = {}
        """The open groups as a resume from the last step would find them."""

    def next_batch(self, step: int) -> list[list[Episode]]:
        config, count = self._config, self._config.prompts_per_step
        is_dynamic = config.algorithm.dynamic_sampling
        drawn = self.drawn = {}
        self._prompts_drawn = self._prompts_skipped = 0
        workers = self._sampler.engines()
        counters = workers.counters
        for _ in range(config.algorithm.max_sampling_rounds if is_dynamic else 1):
            drawn |= self._draw(step)
            groups = [group.trainable for group in drawn.values() if group.trainable]
            counts = [distinct_rewards(group, config.algorithm.dynamic_sampling_reward) for group in groups]
            varied = [group for group, distinct in zip(groups, counts, strict=True) if distinct > 1]
            if groups and not any(counts):
                raise RolloutError(
                    f"No sample has a number for algorithm.dynamic_sampling_reward="
                    f"{config.algorithm.dynamic_sampling_reward}. Name a reward, or NAME/KEY of a dict that "
                    "it returns, as in the metric reward/NAME/KEY."
                )
            if len(varied) >= count:
                break
        self._tracker.add({"sampling/prompts": len(drawn)})
        if config.sampling.n > 1:
            self._tracker.add({"sampling/prompts_with_signal": len(varied)})
        self._tracker.add(draft_metrics(counters, workers.counters))
        if self._task.episode_code:
            self._tracker.add(cache_metrics(counters, workers.counters))
        if is_dynamic and len(varied) < count:
            logger.warning(
                "Only %d of %d prompts got rewards that differ, short of prompts_per_step=%d. "
                "See algorithm.max_sampling_rounds.",
                len(varied),
                len(drawn),
                count,
            )
        return (varied or groups)[:count] if is_dynamic else groups

    def mark_trained(self, step: int) -> None:
        self.prompts_used += self._prompts_drawn
        self._tracker.add({"data/epoch": self.prompts_used / len(self._task.train)})
        if self._solved:
            self._solved.update(self.drawn)
            self._tracker.add(
                {"data/solved_fraction": self._solved.fraction, "data/skipped_prompts": self._prompts_skipped}
            )
        self.drawn = {}
        groups = self._open.copy_of_groups()
        self._carried = {number: as_resumed(group, step) for number, group in groups.items()}

    def save(self, checkpoint: Path) -> None:
        if self._config.partial.extra_prompts:
            write_groups(checkpoint, self._carried)
        if self._solved:
            self._solved.save(checkpoint)

    def load(self, checkpoint: Path, prompts_used: int, with_open_groups: bool) -> None:
        self.prompts_used = prompts_used
        if self._config.partial.extra_prompts and with_open_groups:
            read_groups(checkpoint, self._open, self._problem, self._config.sampling.params())
        if self._solved:  # the groups do not fit if data.drop_solved has only now been set
            self._solved.load(checkpoint, must_exist=with_open_groups)

    def _draw(self, step: int) -> dict[int, EpisodeGroup]:
        """`prompts_per_step` scored groups, by their numbers."""
        config, version = self._config, step - 1
        # No later step would train on the last one's extra prompts.
        extra = config.partial.extra_prompts if step < config.steps else 0
        while len(self._open.groups) < config.prompts_per_step + extra:
            number = self.prompts_used + self._prompts_drawn
            problem = self._problem(number)
            if self._solved and self._solved.is_left_out(problem, number):
                self._prompts_skipped += 1
            else:
                # A seed per group: its samples are new at each step, and the same on any worker.
                params = config.sampling.params(seed=derive_key(config.seed, step, self._prompts_drawn))
                self._open.add(number, problem, params, version)
            self._prompts_drawn += 1
        numbers, due_version = set(self._open.groups), version - config.partial.max_staleness
        groups = self._sampler.complete(self._open, config.prompts_per_step, "generate", due_version)
        return dict(zip(sorted(numbers - self._open.groups.keys()), groups, strict=True))

    def _problem(self, number: int) -> Problem:
        return self._task.problems_after(number, 1, self._config.seed)[0]
