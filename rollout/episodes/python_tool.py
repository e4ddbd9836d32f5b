"""The built-in tool that runs a model's Python, in the sandbox of reward=code."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from rollout.sandbox.bubblewrap import Limits
from rollout.sandbox.jobs import run_script
from rollout.sandbox.runner import Job, Runner
from rollout.user_code import UserCode


@dataclass(frozen=True, kw_only=True)
class PythonTool(UserCode):
    """It carries the run's limits to the process that hosts the tools."""

    kind: str = "tool"
    setting: str = f"{__name__}:python"
    limits: Limits

    def load(self, *_: Any, **__: Any) -> Callable[..., str]:
        with closing(Runner(self.limits)) as runner:
            runner.require_working()

        def python(code: str) -> str:
            """Runs a Python program, and gives what it prints. Nothing is kept from one call to the next.

            Args:
                code: The whole program. It has no network, and can start no other program.
            """
            with closing(Runner(self.limits)) as runner:
                result = runner.run(Job(run_script, {"source": code, "shows_last_value": True}))
            printed = (result.stdout + result.stderr).rstrip()
            # The error is first, as a long observation loses its end.
            return f"Error: {result.problem}\n{printed}".rstrip() if result.problem else printed

        return python
