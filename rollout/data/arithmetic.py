"""The built-in task: sums that a small model can do, but rarely gets to within a short reply."""

from rollout.data.examples import Example
from rollout.types import BUILT_IN_TASK

NAME = BUILT_IN_TASK
MAX_TOKENS = 16
# The form is learnt in a few steps. After that, full-sized updates only wear the arithmetic away.
LEARNING_RATE, LR_SCHEDULE = 1e-5, "linear"
SYSTEM_PROMPT = "Be brief."


def examples() -> list[Example]:
    return [
        Example(
            f"What is {first} plus {second}?", str(first + second), f"the built-in sum {first} + {second}"
        )
        for first in range(10, 80)
        for second in range(1, 10)
    ]
