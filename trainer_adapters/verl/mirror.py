"""Keeps tensor-parallel engines in step: the first rank repeats each of its calls on the others."""

from functools import partial
from typing import Any

import ray

from rollout import Engine

MIRRORED = ("submit", "step", "abort", "sleep", "wake_up", "reset_prefix_cache")


class MirroredEngine:
    def __init__(self, engine: Engine, followers: list[Any]) -> None:
        self._engine = engine
        self._followers = followers

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name) if name in MIRRORED else getattr(self._engine, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        calls = [each.follow.remote(name, arguments) for each in self._followers]
        try:
            result = getattr(self._engine, name)(*arguments)
        finally:
            ray.wait(calls, num_returns=len(calls))  # so that the next call cannot overtake this one
        ray.get(calls)
        return result
