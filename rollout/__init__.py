"""A generation engine for RL rollouts. Only the names exported here are public."""

from typing import TYPE_CHECKING, Any

from rollout.errors import RolloutError
from rollout.types import Group, Sample, SamplingParams

if TYPE_CHECKING:
    from rollout.engine.engine import Engine

__all__ = ["Engine", "Group", "RolloutError", "Sample", "SamplingParams"]


def __getattr__(name: str) -> Any:
    """The engine imports torch, which a process that only scores samples does without."""
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rollout.engine.engine import Engine

    return Engine


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
