"""The training loop: the engines and the trainers take turns on the device."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rollout.config import TrainConfig
from rollout.controller.checkpoints import NotSaved, RunState
from rollout.controller.collector import Collector
from rollout.controller.planning import deal_out, plan_step
from rollout.controller.run_folder import RunFolder
from rollout.controller.sampler import Sampler
from rollout.controller.task import Task
from rollout.controller.validation import validate
from rollout.episodes.dialogue import Dialogue
from rollout.errors import RolloutError, Stopped
from rollout.policy.colocation import Colocation
from rollout.rewards.scoring import Scoring
from rollout.tracking.tracker import Tracker
from rollout.training.algorithm.hooks import Hook

logger = logging.getLogger(__name__)


class Controller:
    def __init__(
        self,
        config: TrainConfig,
        task: Task,
        colocation: Colocation,
        scoring: Scoring,
        folder: RunFolder,
        tracker: Tracker,
        dialogue: Dialogue | None = None,
    ) -> None:
        self.config = config
        self.task = task
        self.colocation = colocation
        self.folder = folder
        self.tracker = tracker
        self.sampler = Sampler(
            config, task, colocation.workers, scoring, dialogue, tracker, colocation.check_for_stop
        )
        self.collector = Collector(config, task, self.sampler, tracker)
        self._advantage = Hook("advantage", config.algorithm, task.advantage_code)
        self.step = 0
        """The last step that was trained on, and so the version of the weights."""
        colocation.phase = tracker.phase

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

    def take_step(self) -> None:
        config, colocation = self.config, self.colocation
        groups = self.collector.next_batch(self.step + 1)
        shares, metrics = plan_step(groups, config, self.step, self._advantage)
        self.tracker.add(metrics)
        colocation.hand_over_to_trainers()
        with self.tracker.phase("train"):
            if any(share.trajectories for share in shares):
                self.tracker.add(colocation.train(shares))
            else:
                logger.warning(
                    "Step %d learns nothing: algorithm.mask_truncated left no sample.", self.step + 1
                )
        self.step += 1
        self.collector.mark_trained()
        if config.checkpoint.weights_every and self.step % config.checkpoint.weights_every == 0:
            with (
                self.tracker.phase("save"),
                self.folder.checkpoints.writing_model(f"weights-{self.step}") as path,
            ):
                colocation.trainers.save_weights(path)
        if config.checkpoint.is_due(self.step, config.steps):
            self.save()
            self.folder.checkpoints.remove_oldest()
        colocation.check_for_stop()
        colocation.hand_over_to_engines(version=self.step)
        self.end_step()

    def end_step(self) -> None:
        if self.step == 0 or self.config.validation.is_due(self.step, self.config.steps):
            self.validate()
        self.tracker.end_step(self.step)
        self.colocation.end_step()

    def validate(self) -> None:
        config, tracker, trainers = self.config, self.tracker, self.colocation.trainers
        groups = validate(config, self.task, self.sampler, tracker, self.step)
        # Only samples that were drawn as in training estimate the KL.
        if config.teacher.path and config.validation.temperature == config.sampling.temperature:
            shares = deal_out([group.trainable for group in groups], 1, config.workers, self.step)
            with self._trainers_turn("validate"):
                tracker.add({"val/teacher_kl": trainers.measure_teacher_kl(shares)})
        if self.folder.best.is_beaten(tracker.results()):
            with self._trainers_turn("save"), self.folder.best.writing(self.step, tracker.results()) as path:
                trainers.save_weights(path)

    @contextmanager
    def _trainers_turn(self, phase: str) -> Iterator[None]:
        self.colocation.hand_over_to_trainers()
        with self.tracker.phase(phase):
            yield
        self.colocation.hand_over_to_engines(version=self.step)

    def begin(self) -> None:
        if self.task.loss_code:
            self.colocation.trainers.use_loss(self.task.loss_code)
        if resumed := self.folder.resumed:
            checkpoint = self.folder.checkpoints.path(resumed.step)
            self.colocation.load(checkpoint)
            self.step = resumed.step
            self.collector.load(checkpoint, resumed.prompts_used, self.folder.open_groups_still_fit)
        self.colocation.hand_over_to_engines(version=self.step)
        if not self.folder.last_step_is_recorded:
            self.tracker.add(resumed.metrics if resumed else {})
            self.end_step()

    def save(self) -> None:
        state = RunState(self.step, self.config.seed, self.collector.prompts_used, self.tracker.results())
        with self.tracker.phase("save"), self.folder.checkpoints.writing(state) as folder:
            self.colocation.save(folder)
            self.collector.save(folder)

    def _save_after(self, error: BaseException) -> None:
        if self.step == 0 or self.step in self.folder.checkpoints.steps():
            return
        try:
            self.colocation.ready_to_save_after_failure()
            self.save()
        except NotSaved as problem:
            error.add_note(str(problem))
        except RolloutError as problem:
            error.add_note(f"Step {self.step} could not be saved. {problem}")
        # After a failure the older ones stay, as the weights may have been going wrong for some steps.
        if isinstance(error, Stopped):
            self.folder.checkpoints.remove_oldest()
