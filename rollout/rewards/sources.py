"""Finds what the `reward` setting names."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollout.rewards.built_in import BUILT_IN
from rollout.user_code import UserCode, find_code

VERL_DEFAULT_NAME = "compute_score"
ALIASES = {"reasoning_gym": "rollout.rewards.reasoning_gym_scores:compute_score"}
FORMS = f"reward must be one of {', '.join([*BUILT_IN, *ALIASES])}, or FILE.py:FUNCTION"


@dataclass(frozen=True)
class RewardSource:
    setting: str
    name: str
    """In metrics and saved samples."""
    weight: float
    code: UserCode | None


def find_rewards(settings: Sequence[str], weights: Sequence[float] | None) -> list[RewardSource]:
    sources: list[RewardSource] = []
    for setting, weight in zip(settings, weights or [1.0] * len(settings), strict=True):
        setting = f"{setting}:{VERL_DEFAULT_NAME}" if setting.endswith(".py") else setting
        code = None if setting in BUILT_IN else find_code("reward", ALIASES.get(setting, setting), FORMS)
        name = code.name if code and setting not in ALIASES else setting
        if any(each.name == name for each in sources):
            name = f"{name}_{len(sources) + 1}"
        sources.append(RewardSource(setting, name, weight, code))
    return sources
