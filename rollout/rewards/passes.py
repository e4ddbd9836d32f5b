"""Which samples pass, and pass@K by the unbiased estimator of Chen et al. (2021)."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rollout.config import ValidationConfig
from rollout.episodes.episode import Score
from rollout.errors import RolloutError
from rollout.rewards.built_in import AGAINST_ANSWER
from rollout.rewards.sources import RewardSource

_ABOUT_FORMAT = re.compile(r"(?<![a-z])format|Format|FORMAT")  # not "information"


@dataclass(frozen=True)
class PassRule:
    rewards: list[str]
    """By their names in metrics."""
    threshold: float

    def values(self, score: Score | None) -> list[float]:
        """Of the rewards that apply to the sample. There are none if it ended in an error, or one failed."""
        verdicts = [score.verdicts[name] for name in self.rewards] if score else []
        if any(verdict.failure for verdict in verdicts):
            return []
        return [verdict.value for verdict in verdicts if verdict.value is not None]

    def passes(self, score: Score | None) -> bool:
        values = self.values(score)
        # Parts such as 0.7 + 0.2 + 0.1 add up to just under 1.
        return bool(values) and (min(values) >= self.threshold or math.isclose(min(values), self.threshold))

    def __str__(self) -> str:
        return f"A sample passes with {self.threshold:g} or more from {' and '.join(self.rewards)}"


def find_pass_rule(validation: ValidationConfig, sources: Sequence[RewardSource]) -> PassRule | None:
    """None if no reward could tell a right answer, or if it is not clear which and one sample is drawn."""
    names = [source.name for source in sources]
    if validation.pass_rewards:
        name_of = {source.setting: source.name for source in sources} | {name: name for name in names}
        if unknown := [name for name in validation.pass_rewards if name not in name_of]:
            raise RolloutError(f"validation.pass_rewards has {unknown[0]!r}. The rewards are {names}.")
        return PassRule([name_of[name] for name in validation.pass_rewards], validation.pass_threshold)
    sources = [source for source in sources if source.setting != "classifier"]  # it has no natural pass mark
    candidates = [source.name for source in sources if source.setting in AGAINST_ANSWER] or [
        source.name for source in sources if source.weight > 0 and not _ABOUT_FORMAT.search(source.name)
    ]
    if len(candidates) == 1:
        return PassRule(candidates, validation.pass_threshold)
    if validation.n > 1 and sources:
        raise RolloutError(
            f"pass@K needs to know which of the rewards {names} tells a right answer. "
            f"Name it, as in validation.pass_rewards={(candidates or names)[0]}."
        )
    return None


def reported_ks(n: int) -> list[int]:
    return sorted({2**power for power in range(n.bit_length())} | {n})


def pass_at_k(n: int, passed: int, k: int) -> float:
    """The chance that k of the n samples, drawn without replacement, include one that passed."""
    draws = math.comb(n, k)
    return (draws - math.comb(n - passed, k)) / draws
