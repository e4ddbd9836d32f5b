"""Reinforcement learning: each step draws and scores episodes, and learns from their advantages."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rollout.controller.collector import Collector
from rollout.controller.job import Job
from rollout.controller.learning import learn, with_kl_penalty
from rollout.controller.metrics import record
from rollout.controller.planning import Groups, plan_step
from rollout.controller.sampler import Sampler
from rollout.controller.validation import validate
from rollout.episodes.episode import Episode
from rollout.policy.policy import Policy
from rollout.tracking.tracker import Tracker
from rollout.training.algorithm.hooks import Hook

logger = logging.getLogger(__name__)
NONE_STALE = {"partial/stale_fraction": 0, "partial/staleness_max": 0, "partial/stale_logprob_abs_mean": 0}


class Reinforcement:
    def __init__(self, job: Job, policy: Policy, tracker: Tracker) -> None:
        self._config, self._task, self._policy, self._tracker = job.config, job.task, policy, tracker
        self.sampler = Sampler(job, policy.engines, tracker)
        self.collector = Collector(job.config, job.task, self.sampler, tracker)
        self._advantage = Hook("advantage", job.config.algorithm, job.task.advantage_code)

    @property
    def prompts_used(self) -> int:
        return self.collector.prompts_used

    def train(self, step: int) -> None:
        groups = self.collector.next_batch(step)
        advantages: dict[Episode, float] = {}
        try:
            minibatches, rewards, metrics = plan_step(
                groups, self._config.algorithm, step, self._advantage, advantages.__setitem__, self._penalise
            )
        finally:  # the samples show why an advantage function failed
            self._record_samples(step, {} if self._config.algorithm.has_critic else advantages)
        self._tracker.add(metrics)
        with self._tracker.phase("train"):
            if rewards:
                learnt = learn(self._policy, minibatches, rewards, self._task.loss_code)
                self._tracker.add((NONE_STALE if self._config.partial.extra_prompts else {}) | learnt)
            else:
                with self._policy.transaction():  # it still counts as a step
                    is_masked = any(episode.sequences for group in groups for episode in group)
                    cause = (
                        "algorithm.mask_truncated left no sample" if is_masked else "no episode has targets"
                    )
                    logger.warning("Step %d learns nothing: %s.", step, cause)
        self.collector.mark_trained(step)

    def get_ready(self) -> None:
        """The next generation would do it too, but so a step's time includes its own sync."""
        self._policy.engines()

    def validate(self, step: int) -> None:
        config = self._config
        groups = validate(config, self._task, self.sampler, self._tracker, step)
        episodes = [episode for group in groups for episode in group.trainable]
        # Only samples that were drawn as in training estimate the KL.
        estimates_kl = config.teacher.path and config.validation.temperature == config.sampling.temperature
        if estimates_kl and any(episode.sequences for episode in episodes):
            sequences = [
                replace(sequence, advantages=0, logprobs=None, experts=None)
                for episode in episodes
                for sequence in episode.sequences
            ]
            with self._tracker.phase("validate"):
                self._tracker.add(
                    {"val/teacher_kl": self._policy.evaluate(sequences, "clipped")["teacher_kl"]}
                )

    def save(self, checkpoint: Path) -> None:
        self.collector.save(checkpoint)

    def load(self, checkpoint: Path, prompts_used: int, with_open_groups: bool) -> None:
        self.collector.load(checkpoint, prompts_used, with_open_groups)

    def _penalise(self, groups: Groups) -> tuple[Groups, dict[str, float]]:
        algorithm = self._config.algorithm
        if algorithm.kl_in != "reward" or algorithm.has_critic:  # GAE takes it token by token
            return groups, {}
        with self._tracker.phase("train"):
            return with_kl_penalty(self._policy, groups)

    def _record_samples(self, step: int, advantages: Mapping[Episode, float]) -> None:
        def with_advantage(episode: Episode) -> Episode:
            score = episode.score and replace(episode.score, advantage=advantages.get(episode))
            return episode.with_score(score) if score else episode

        groups = [
            replace(group, episodes=list(map(with_advantage, group.episodes)))
            for group in self.collector.drawn.values()
        ]
        record(self._tracker, groups, "train", step, self._config.samples.prompts, self._task.pass_rule)
