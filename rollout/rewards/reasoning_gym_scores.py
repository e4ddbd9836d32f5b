"""The scorers of the reasoning-gym package as a reward."""

from typing import Any

from rollout.chat.replies import graded_part
from rollout.data.reasoning_gym_tasks import load_dataset
from rollout.errors import RolloutError
from rollout.rewards.confinement import run_confined
from rollout.types import REASONING_GYM

SCORERS_PACKAGES = ("reasoning_gym", "sympy", "mpmath", "numpy")


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]
) -> float:
    """The task's own score for what the last <answer> tags hold, or else for the whole reply."""
    if not str(data_source).startswith(REASONING_GYM):
        raise RolloutError(f"reward=reasoning_gym scores only the rows of data.train={REASONING_GYM}TASK.")
    dataset = load_dataset(data_source)
    from reasoning_gym.utils import extract_answer

    reply = graded_part(solution_str).content
    answer = extract_answer(reply)

    def score(text: str | None) -> float | None:
        # Many scorers hand the text to eval, some of them through sympy.
        return run_confined(lambda: dataset.score_answer(text, extra_info), SCORERS_PACKAGES)

    if (value := score(reply.strip() if answer is None else answer)) is not None:
        return value
    # Some scorers raise on a reply that they cannot parse. One that fails on the right answer is broken.
    if extra_info["answer"] is not None and score(extra_info["answer"]) is None:
        raise RolloutError(f"The scorer of {data_source} fails on the row's own answer.")
    return 0.0
