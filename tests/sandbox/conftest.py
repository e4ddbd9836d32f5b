from contextlib import closing

import pytest

from rollout.config.rewards import CodeConfig
from rollout.data.examples import Example
from rollout.rewards import code_tests
from rollout.rewards.code import grade_program
from rollout.sandbox.runner import Runner


@pytest.fixture(scope="module")
def grade():
    """The verdict on a reply to a row, under small limits."""
    limits = CodeConfig(timeout_s=1, memory_mib=256, disk_mib=4, output_mib=1, packages=["numpy"]).limits()
    with closing(Runner(limits)) as runner:

        def grade(reply, row):
            example = Example(row.get("prompt", "Write it."), None, "row 1", row)
            return grade_program(runner, reply, code_tests.tests_of(example))

        yield grade
