"""The loop of `rollout train`: steps of some method on a `Policy`, with validation and checkpoints."""

from pathlib import Path
from typing import Protocol

from rollout.config import TrainConfig
from rollout.controller.checkpoints import NotSaved, RunState
from rollout.controller.run_folder import RunFolder
from rollout.errors import RolloutError, Stopped
from rollout.policy.policy import Policy
from rollout.tracking.tracker import Tracker


class Method(Protocol):
    """How a run learns. It adds its metrics to the tracker."""

    @property
    def prompts_used(self) -> int: ...

    def train(self, step: int) -> None:
        """In one transaction of the policy, whose version is then `step`."""

    def get_ready(self) -> None:
        """For the next step, once this one is saved."""

    def validate(self, step: int) -> None: ...

    def save(self, checkpoint: Path) -> None: ...

    def load(self, checkpoint: Path, prompts_used: int, with_open_groups: bool) -> None: ...


class Controller:
    def __init__(
        self, config: TrainConfig, policy: Policy, method: Method, folder: RunFolder, tracker: Tracker
    ) -> None:
        self.config = config
        self.policy = policy
        self.method = method
        self.folder = folder
        self.tracker = tracker
        policy.colocation.phase = tracker.phase

    @property
    def step(self) -> int:
        """The last that was trained on."""
        return self.policy.version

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

    def begin(self) -> None:
        if resumed := self.folder.resumed:
            checkpoint = self.folder.checkpoints.path(resumed.step)
            self.policy.load(checkpoint, version=resumed.step)
            self.method.load(checkpoint, resumed.prompts_used, self.folder.open_groups_still_fit)
        self.method.get_ready()
        if not self.folder.last_step_is_recorded:
            self.tracker.add(resumed.metrics if resumed else {})
            self.end_step()

    def take_step(self) -> None:
        config, checkpoints = self.config, self.folder.checkpoints
        self.method.train(self.step + 1)
        if config.checkpoint.weights_every and self.step % config.checkpoint.weights_every == 0:
            with self.tracker.phase("save"), checkpoints.writing_model(f"weights-{self.step}") as path:
                self.policy.save(path, weights_only=True)
        if config.checkpoint.is_due(self.step, config.steps):
            self.save()
            checkpoints.remove_oldest()
        self.policy.colocation.check_for_stop()
        self.method.get_ready()
        self.end_step()

    def end_step(self) -> None:
        tracker, best = self.tracker, self.folder.best
        if self.config.validation.is_due(self.step, self.config.steps):
            self.method.validate(self.step)
            if best.is_beaten(tracker.results()):
                with tracker.phase("save"), best.writing(self.step, tracker.results()) as path:
                    self.policy.save(path, weights_only=True)
        tracker.end_step(self.step)

    def save(self) -> None:
        state = RunState(self.step, self.config.seed, self.method.prompts_used, self.tracker.results())
        with self.tracker.phase("save"), self.folder.checkpoints.writing(state) as folder:
            self.policy.save(folder)
            self.method.save(folder)

    def _save_after(self, error: BaseException) -> None:
        if self.step == 0 or self.step in self.folder.checkpoints.steps():
            return
        try:
            self.policy.colocation.give_to_trainers_after_failure()
            self.save()
        except NotSaved as problem:
            error.add_note(str(problem))
        except RolloutError as problem:
            error.add_note(f"Step {self.step} could not be saved. {problem}")
        # After a failure the older ones stay, as the weights may have been going wrong for some steps.
        if isinstance(error, Stopped):
            self.folder.checkpoints.remove_oldest()
