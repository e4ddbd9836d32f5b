"""The training loop: the engines and the trainers take turns on the device."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

from rollout.chat.transcripts import Transcriber
from rollout.cluster.engines import EnginesLost, Generation
from rollout.cluster.streams import Streams
from rollout.cluster.workers import Workers
from rollout.config import TrainConfig
from rollout.controller.checkpoints import NotSaved, RunState
from rollout.controller.open_groups import OpenGroup, OpenGroups, read_groups, write_groups
from rollout.controller.outcomes import Outcome, sample_rows, sound_samples, summarise
from rollout.controller.run_folder import RunFolder
from rollout.engine.requests import derive_key
from rollout.errors import RolloutError, Stopped
from rollout.tasks.episodes.dialogue import Dialogue
from rollout.tasks.rewards.scoring import Pending, Scoring
from rollout.tasks.task import Problem, Task
from rollout.tracking.tracker import Tracker
from rollout.trainer import ScoredGroup
from rollout.types import Group, SamplingParams

logger = logging.getLogger(__name__)
OnGroup = Callable[[int, Group], None]


class Controller:
    def __init__(
        self,
        config: TrainConfig,
        task: Task,
        workers: Workers,
        scoring: Scoring,
        folder: RunFolder,
        tracker: Tracker,
        dialogue: Dialogue | None = None,
        check_for_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.config = config
        self.task = task
        self.workers = workers
        self.scoring = scoring
        self.folder = folder
        self.tracker = tracker
        self.dialogue = dialogue
        self.check_for_stop = check_for_stop
        self.step = 0
        """The last step that was trained on, and so the version of the weights."""
        self._prompts_used = 0
        self._prompts_drawn = 0
        """By the step under way. They count as used only once it has been trained on."""
        self._open = OpenGroups(dialogue)
        self._carried: dict[int, OpenGroup] = {}
        """The open groups as the last step left them."""
        self._restarts = 0
        self._transcriber = Transcriber(task.chat, config.sampling.stop) if task.chat else None

    def run(self) -> None:
        """However it ends, the last finished step is saved, and the error's notes say how to go on."""
        try:
            self.begin()
            while self.step < self.config.steps:
                self.take_step()
        except (Exception, SystemExit) as error:  # the display exits when its pipe is closed
            if not isinstance(error, NotSaved):
                self._save_after(error)
            error.add_note(self.folder.how_to_resume(after_failure=not isinstance(error, Stopped)))
            raise

    def _save_after(self, error: BaseException) -> None:
        if self.step == 0 or self.step in self.folder.checkpoints.steps():
            return
        try:
            self.workers.ready_to_save_after_failure()
            self.save()
        except NotSaved as problem:
            error.add_note(str(problem))
        except RolloutError as problem:
            error.add_note(f"Step {self.step} could not be saved. {problem}")
        # After a failure the older ones stay, as the weights may have been going wrong for some steps.
        if isinstance(error, Stopped):
            self.folder.checkpoints.remove_oldest()

    def take_step(self) -> None:
        groups = self.roll_out(self.step + 1)
        self.hand_over_to_trainers()
        with self.tracker.phase("train"):
            self.tracker.add(self.workers.train(groups))
        self.step += 1
        self._prompts_used += self._prompts_drawn
        self._carried = self._open.copy_of_groups()
        if self.config.checkpoint.is_due(self.step, self.config.steps):
            self.save()
            self.folder.checkpoints.remove_oldest()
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

    def generate(
        self,
        prompts: list[list[int]],
        params: list[SamplingParams],
        on_group: OnGroup = lambda index, group: None,
    ) -> list[Group]:
        generation = Generation(prompts, params, self.workers.engines.replicas, on_group)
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
                    "Run `rollout doctor` before you try to resume."
                ) from None
            logger.warning("Restarting, as %s.", lost)
        with self.tracker.phase("recover"):
            self.survives(self.workers.replace_lost_engines)
        return False

    def begin(self) -> None:
        if resumed := self.folder.resumed:
            self.workers.load(self.folder.checkpoints.path(resumed.step))
            self.step, self._prompts_used = resumed.step, resumed.prompts_used
            if self.config.partial.extra_prompts and self.folder.open_groups_still_fit:
                path = self.folder.checkpoints.path(self.step)
                self._open.groups = read_groups(path, self._problem, self.config.sampling.params())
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
        state = RunState(self.step, self.config.seed, self._prompts_used, self.tracker.results())
        with self.tracker.phase("save"), self.folder.checkpoints.writing(state) as folder:
            self.workers.save(folder)
            if self.config.partial.extra_prompts:
                write_groups(folder, self._carried)

    def roll_out(self, step: int) -> list[ScoredGroup]:
        config, count = self.config, self.config.prompts_per_step
        is_dynamic = config.algorithm.dynamic_sampling
        outcomes: list[Outcome] = []
        self._prompts_drawn = 0
        for _ in range(config.algorithm.max_sampling_rounds if is_dynamic else 1):
            outcomes += self._draw(step)
            groups = [group for group in (each.for_training(self.step) for each in outcomes) if group.samples]
            varied = [group for group in groups if min(group.rewards) != max(group.rewards)]
            if len(varied) >= count:
                break
        self.record(outcomes, "train", step)
        self.tracker.add({"sampling/prompts": len(outcomes), "sampling/prompts_with_signal": len(varied)})
        if is_dynamic and len(varied) < count:
            logger.warning(
                "Only %d of %d prompts got rewards that differ, short of prompts_per_step=%d. "
                "See algorithm.max_sampling_rounds.",
                *(len(varied), len(outcomes), count),
            )
        elif not varied and not config.algorithm.has_critic:
            logger.warning("No prompt's rewards differ in step %d, so it has nothing to learn from.", step)
        return (varied or groups)[:count] if is_dynamic else groups

    def validate(self) -> None:
        greedy = self.config.sampling.params(n=1, temperature=0)
        self.record(self.attempt(self.task.val, [greedy] * len(self.task.val), "validate"), "val", self.step)

    def attempt(self, problems: list[Problem], params: list[SamplingParams], phase: str) -> list[Outcome]:
        if self.dialogue:
            episodes = OpenGroups(self.dialogue)
            for number, (problem, each) in enumerate(zip(problems, params, strict=True)):
                episodes.add(number, problem, each, self.step)
            return self._complete(episodes, len(problems), phase)

        def generate(on_group: OnGroup) -> dict[int, Group]:
            return dict(
                enumerate(self.generate([each.prompt_ids.tolist() for each in problems], params, on_group))
            )

        return self._scored(dict(enumerate(problems)), generate, phase)

    def _draw(self, step: int) -> list[Outcome]:
        """The outcomes of `prompts_per_step` prompts."""
        config, count, first = self.config, self.config.prompts_per_step, self._prompts_drawn
        extra = (
            config.partial.extra_prompts if step < config.steps else 0
        )  # no later step would train on them
        self._prompts_drawn += count + extra - len(self._open.groups)
        places = range(first, self._prompts_drawn)
        problems = [self._problem(self._prompts_used + place) for place in places]
        # A seed per group: its samples are new at each step, and the same on any worker.
        params = [config.sampling.params(seed=derive_key(config.seed, step, place)) for place in places]
        if not config.partial.extra_prompts:
            return self.attempt(problems, params, "generate")
        for place, problem, each in zip(places, problems, params, strict=True):
            self._open.add(self._prompts_used + place, problem, each, self.step)
        return self._complete(self._open, count, "generate")

    def _problem(self, number: int) -> Problem:
        return self.task.problems_after(number, 1, self.config.seed)[0]

    def _complete(self, groups: OpenGroups, count: int, phase: str) -> list[Outcome]:
        due_version = self.step - self.config.partial.max_staleness

        def generate(on_group: OnGroup) -> dict[int, Group]:
            def run() -> None:
                groups.run(Streams(self.workers.engines), count, due_version, on_group, self.check_for_stop)

            while not self.survives(run):
                self.hand_over_to_engines()
            return groups.take(count)

        return self._scored({number: each.problem for number, each in groups.groups.items()}, generate, phase)

    def _scored(
        self, problems: Mapping[int, Problem], generate: Callable[[OnGroup], dict[int, Group]], phase: str
    ) -> list[Outcome]:
        """Each group is scored as soon as it has ended, while the others are still being generated."""
        pending: dict[int, Pending] = {}
        transcribed: dict[int, Group] = {}

        def begin_scoring(number: int, group: Group) -> None:
            transcribed[number] = self._with_tags(group)
            samples = sound_samples(transcribed[number])
            pending[number] = self.scoring.begin(
                problems[number].example, samples, self.step, group.prompt_ids
            )

        with self.tracker.phase(phase):
            groups = generate(begin_scoring)
        if not any(map(sound_samples, groups.values())):
            raise RolloutError(
                "Every sample met logits that are not finite in the engine. If model.dtype is float16, "
                "set it to bfloat16. If not, the weights have diverged: move the newest checkpoint away "
                "to resume from the one before, and lower trainer.learning_rate."
            )
        with self.tracker.phase("score"):
            for number in sorted(groups.keys() - pending.keys()):  # complete since an earlier step
                begin_scoring(number, groups[number])
            scores = self.scoring.finish([pending[number] for number in groups], self.check_for_stop)
        return [
            Outcome(problems[number].example, transcribed[number], group_scores)
            for number, group_scores in zip(groups, scores, strict=True)
        ]

    def _with_tags(self, group: Group) -> Group:
        if self._transcriber is None or self.dialogue:  # an episode's turns got theirs as they ended
            return group
        samples = [self._transcriber.with_tags(sample, group.prompt_ids) for sample in group.samples]
        return replace(group, samples=samples)

    def record(self, outcomes: list[Outcome], split: str, step: int) -> None:
        prefix = "val/" if split == "val" else ""
        self.tracker.add({prefix + name: value for name, value in summarise(outcomes).items()})
        self.tracker.add_samples(
            split, step, sample_rows(outcomes[: self.config.samples.prompts], split, step)
        )
