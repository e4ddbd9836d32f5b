"""A generation engine for RL rollouts. Only the names exported here are public."""

from rollout.engine.engine import Engine
from rollout.errors import RolloutError
from rollout.types import Group, Sample, SamplingParams

__all__ = ["Engine", "Group", "RolloutError", "Sample", "SamplingParams"]
