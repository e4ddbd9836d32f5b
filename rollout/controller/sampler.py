"""Draws groups on the workers, and scores each as soon as it has ended."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rollout.chat.transcripts import Transcriber
from rollout.controller.job import Job
from rollout.controller.open_groups import EpisodeGroup, OpenGroups
from rollout.data.prompts import Problem
from rollout.episodes.episode import Score
from rollout.errors import RolloutError
from rollout.rewards.scoring import Pending
from rollout.tracking.tracker import Tracker
from rollout.types import SamplingParams
from rollout.workers.rollout_workers import RolloutWorkers


class Sampler:
    def __init__(self, job: Job, engines: Callable[[], RolloutWorkers], tracker: Tracker) -> None:
        self.engines = engines
        """Gives them awake, with the present weights."""
        self.check_for_stop = job.check_for_stop
        self._scoring = job.scoring
        self._dialogue = job.dialogue
        self._agents = job.agents
        self._tracker = tracker
        self._transcriber = Transcriber(job.task.chat, job.config.sampling.stop) if job.task.chat else None
        self.training_groups = OpenGroups(self._dialogue, self._transcriber, agents=self._agents)
        """With partial rollouts, some stay open from step to step."""

    def sample(
        self,
        problems: Sequence[Problem],
        params: Sequence[SamplingParams],
        phase: str,
        on_progress: Callable[[int], None] = lambda groups: None,
    ) -> list[EpisodeGroup]:
        """A scored group for each problem, in order. `on_progress` is told how many have ended."""
        groups = OpenGroups(self._dialogue, self._transcriber, self.training_groups.open_count, self._agents)
        version = self.engines().weight_version
        for number, (problem, setting) in enumerate(zip(problems, params, strict=True)):
            groups.add(number, problem, setting, version)
        return self.complete(groups, len(problems), phase, on_progress=on_progress)

    def complete(
        self,
        groups: OpenGroups,
        count: int,
        phase: str,
        due_version: int = -1,
        on_progress: Callable[[int], None] = lambda groups: None,
    ) -> list[EpisodeGroup]:
        """Takes `count` of the groups out, scored. The others stay open."""
        workers = self.engines()
        pending: dict[int, Pending] = {}

        def on_complete(number: int) -> None:
            pending[number] = self._begin_scoring(groups.groups[number], workers.weight_version)
            on_progress(len(pending))

        with self._tracker.phase(phase):
            # Cached and recomputed KV differ in rounding, and a resumed step must not.
            workers.reset_prefix_cache()
            groups.run(workers.step_loop, count, due_version, on_complete, self.check_for_stop)
        taken = groups.take(count)
        if all(episode.ending == "error" for group in taken.values() for episode in group.episodes):
            raise RolloutError(
                "Every sample met logits that are not finite in the engine. If model.dtype is float16, "
                "set it to bfloat16. If not, the weights have diverged: move the newest checkpoint away "
                "to resume from the one before, and lower trainer.learning_rate."
            )
        if self._scoring.needs_devices:
            # They wake only if more is drawn with these weights. Mostly the trainers come next.
            with self._tracker.phase("switch"):
                workers.sleep(1)
        with self._tracker.phase("score"):
            for number in sorted(taken.keys() - pending.keys()):  # complete since an earlier step
                pending[number] = self._begin_scoring(taken[number], workers.weight_version)
            scores = self._scoring.finish([pending[number] for number in taken], self.check_for_stop)
        return [_scored(*pair) for pair in zip(taken.values(), scores, strict=True)]

    def _begin_scoring(self, group: EpisodeGroup, version: int) -> Pending:
        sound = [episode for episode in group.episodes if episode.ending != "error"]
        pending = self._scoring.begin(group.problem.example, sound, version)
        for episode in sound:
            _ = episode.sequences  # built now, while the scorers and the workers are busy
        return pending


def _scored(group: EpisodeGroup, scores: list[Score]) -> EpisodeGroup:
    """`scores` has one for each episode that did not end in an error."""
    remaining = iter(scores)
    episodes = [
        episode if episode.ending == "error" else episode.with_score(next(remaining))
        for episode in group.episodes
    ]
    return replace(group, episodes=episodes)
