"""The loop of `rollout train`: steps of some method on a `Policy`, with validation and checkpoints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from rollout.config import TrainConfig
from rollout.controller.background_saves import BackgroundSaves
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
        """For the next step, once the saves of this one have begun."""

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
        self.saves = BackgroundSaves(policy)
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
            self._save_after(error)
            error.add_note(self.folder.how_to_resume(after_failure=not isinstance(error, Stopped)))
            raise
        finally:
            self.saves.give_up()  # any are left only after a second signal

    def begin(self) -> None:
        if resumed := self.folder.resumed:
            checkpoint = self.folder.checkpoints.path(resumed.step)
            self.policy.load(checkpoint, version=resumed.step)
            self.method.load(checkpoint, resumed.prompts_used, self.folder.open_groups_still_fit)
            if self.folder.last_step_is_recorded:  # its job may have died before its best model was written
                logged = self.folder.metrics_that_still_hold(self.step)
                if self.config.checkpoint.best in logged:
                    self._save_if_best(logged)
        self.method.get_ready()
        if not self.folder.last_step_is_recorded:
            self.tracker.add(resumed.metrics if resumed else {})
            self.end_step()

    def take_step(self) -> None:
        config, checkpoints = self.config, self.folder.checkpoints
        self.method.train(self.step + 1)
        self.saves.check()
        if config.checkpoint.weights_every and self.step % config.checkpoint.weights_every == 0:
            with self.tracker.phase("save"):
                self.saves.begin(checkpoints.writing_model(f"weights-{self.step}"), weights_only=True)
        if config.checkpoint.is_due(self.step, config.steps):
            self._begin_checkpoint(removes_oldest=True)
        self.policy.colocation.check_for_stop()
        self.method.get_ready()
        self.end_step()

    def end_step(self) -> None:
        if self.config.validation.is_due(self.step, self.config.steps):
            self.method.validate(self.step)
            self._save_if_best(self.tracker.results())
        if self.step == self.config.steps:  # the last step's line says that the run has finished
            with self.tracker.phase("save"):
                self.saves.wait()
        self.tracker.end_step(self.step)

    def save(self, removes_oldest: bool = False) -> None:
        """A checkpoint, which is on disk when this returns."""
        self._begin_checkpoint(removes_oldest)
        with self.tracker.phase("save"):
            self.saves.wait()

    def _begin_checkpoint(self, removes_oldest: bool) -> None:
        state = RunState(self.step, self.config.seed, self.method.prompts_used, self.tracker.results())
        with self.tracker.phase("save"):
            self.saves.begin(self.folder.checkpoints.writing(state, removes_oldest), also=self.method.save)

    def _save_if_best(self, metrics: Mapping[str, float]) -> None:
        if self.folder.best.is_beaten(metrics):
            with self.tracker.phase("save"):
                self.saves.begin(self.folder.best.writing(self.step, metrics), weights_only=True)

    def _save_after(self, error: BaseException) -> None:
        problems = self._end_saves()
        for problem in problems:
            error.add_note(str(problem))
        has_failed = any(isinstance(each, NotSaved) and each.step == self.step for each in (error, *problems))
        if has_failed or self.step == 0 or self.step in self.folder.checkpoints.steps():
            return
        try:
            self.policy.colocation.give_to_trainers_after_failure()
            # After a failure the older ones stay, as the weights may have been going wrong for some steps.
            self.save(removes_oldest=isinstance(error, Stopped))
        except NotSaved as problem:
            error.add_note(str(problem))
        except RolloutError as problem:
            error.add_note(f"Step {self.step} could not be saved. {problem}")

    def _end_saves(self) -> list[BaseException]:
        """Waits for those under way, unless a trainer is stuck and would never report on its files."""
        try:
            if self.saves.are_under_way:
                self.policy.colocation.trainers.require_idle()
        except RolloutError:
            return self.saves.give_up()
        return self.saves.collect_errors()
