"""`data.drop_solved`: which prompts are left out for now, since their last samples were all right."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from rollout.controller.open_groups import EpisodeGroup
from rollout.controller.task import Task
from rollout.data.prompts import Problem
from rollout.errors import RolloutError

logger = logging.getLogger(__name__)
FILE_NAME = "solved_prompts.json"
EPOCHS_UNTIL_RETRY = 10


class SolvedPrompts:
    """A number is a place in the run's order of rows, counted through all its epochs."""

    def __init__(self, task: Task, prompts_per_step: int) -> None:
        assert task.pass_rule is not None
        self._passes = task.pass_rule.passes
        self._prompts_per_step = prompts_per_step
        self._row_count = len(task.train)
        # By content, so that they stay the same when rows are added before a resume.
        self._keys = {problem: task.split.exact_key(problem.example) for problem in task.train}
        self._prompt_count = len(set(self._keys.values()))
        self._solved_at: dict[str, int] = {}
        self._has_warned = False

    @property
    def fraction(self) -> float:
        return len(self._solved_at) / self._prompt_count

    def is_left_out(self, problem: Problem, number: int) -> bool:
        solved_at = self._solved_at.get(self._keys[problem])
        if solved_at is None:
            return False
        return number // self._row_count < solved_at // self._row_count + EPOCHS_UNTIL_RETRY

    def update(self, groups: Mapping[int, EpisodeGroup]) -> None:
        for number, group in groups.items():
            key = self._keys[group.problem]
            if all(self._passes(episode.score) for episode in group.episodes):
                self._solved_at[key] = number
            else:
                self._solved_at.pop(key, None)
        unsolved = self._prompt_count - len(self._solved_at)
        if self._solved_at and unsolved < self._prompts_per_step and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Only %d of %d prompts are not solved, fewer than prompts_per_step=%d. So a step spans "
                "several epochs: it repeats those, and tries the solved ones again sooner. Add harder rows.",
                unsolved,
                self._prompt_count,
                self._prompts_per_step,
            )

    def save(self, checkpoint: Path) -> None:
        (checkpoint / FILE_NAME).write_text(json.dumps(self._solved_at))

    def load(self, checkpoint: Path, must_exist: bool) -> None:
        path, present = checkpoint / FILE_NAME, set(self._keys.values())
        if not (must_exist or path.exists()):
            return
        try:
            stored = json.loads(path.read_bytes())
            self._solved_at = {key: int(number) for key, number in stored.items() if key in present}
        except (OSError, ValueError, TypeError, AttributeError, OverflowError) as error:
            raise RolloutError(
                f"{path} is damaged ({error!r}). Restore it, or move its checkpoint away."
            ) from error
