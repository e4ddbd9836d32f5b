"""The driver's handle on one episode's environment, or on its instance of a class of tools."""

from typing import Any

from rollout.data.examples import Example
from rollout.episodes.observations import Observation
from rollout.episodes.processes import CallFailed, Host


def row_of(example: Example) -> dict[str, Any]:
    """What an environment or an agent is given."""
    return {"prompt": example.prompt, "answer": example.answer, "answer_text": example.answer, **example.row}


class Instance:
    """Its methods wait, and their failures name the method with its file and line."""

    def __init__(self, host: Host, timeout_s: float) -> None:
        self.process = host.fork()
        self._outline = host.outline
        self._timeout_s = timeout_s

    def reset(self, example: Example) -> Observation | None:
        """Makes the instance, and returns its first observation."""
        self._ask("create", row_of(example), hook="__init__")
        return self._ask("reset", dict(example.row))

    def step(self, text: str) -> tuple[Observation, float, bool]:
        return self._ask("step", text)

    def final_reward(self) -> float:
        return self._ask("get_reward") if "get_reward" in self._outline.hooks else 0.0

    def state(self) -> dict[str, Any]:
        return self._ask("state", hook="__getattribute__")

    def close(self) -> None:
        try:
            self._ask("close")
        finally:
            self.process.close()

    def _ask(self, request: str, *arguments: Any, hook: str | None = None) -> Any:
        try:
            return self.process.ask(self._timeout_s, request, *arguments)
        except CallFailed as error:
            raise type(error)(f"{self._outline.label(hook or request)} {error}") from None
