"""A generation engine for RL rollouts, and a trainer beside it. Only the names exported here are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollout.errors import RolloutError
from rollout.types import Group, Prompt, Sample, SamplingParams

if TYPE_CHECKING:
    from rollout.engine.engine import Engine
    from rollout.policy.policy import Policy
    from rollout.training.algorithm.inputs import AdvantageInputs, LossInputs
    from rollout.training.interface import Trainer
    from rollout.training.sequences import TokenSequence
    from rollout.workers.rollout_workers import RolloutWorkers

__all__ = [
    "AdvantageInputs",
    "Engine",
    "Group",
    "LossInputs",
    "Policy",
    "Prompt",
    "RolloutError",
    "RolloutWorkers",
    "Sample",
    "SamplingParams",
    "TokenSequence",
    "Trainer",
]
# These import torch and Ray, which a process that only scores samples does without.
_LAZY = {
    "AdvantageInputs": "rollout.training.algorithm.inputs",
    "LossInputs": "rollout.training.algorithm.inputs",
    "Engine": "rollout.engine.engine",
    "Policy": "rollout.policy.policy",
    "Trainer": "rollout.training.interface",
    "TokenSequence": "rollout.training.sequences",
    "RolloutWorkers": "rollout.workers.rollout_workers",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
