"""Which samples pass, and pass@K by the unbiased estimator of Chen et al. (2021)."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollout.config import ValidationConfig
from rollout.episodes.episode import Score
from rollout.errors import RolloutError
from rollout.rewards.built_in import GRADERS
from rollout.rewards.by_source import RewardsBySource
from rollout.rewards.sources import RewardSource

_ABOUT_FORMAT = re.compile(r"(?<![a-z])format|Format|FORMAT")  # not "information"


@dataclass(frozen=True)
class PassRule:
    rewards: list[str]
    """By their names in metrics: NAME, or NAME/KEY of the dict that it returns."""
    threshold: float
    otherwise: Sequence[str] = ()
    """These decide for a row that gets none of `rewards`."""
    depends_on_row: bool = False

    def values(self, score: Score | None) -> list[float]:
        """Of the rewards that apply to the sample. There are none if it ended in an error, or one failed."""
        if score is None:
            return []
        for names in (self.rewards, self.otherwise):
            if any(score.verdicts[_reward_of(name)].failure for name in names):
                return []
            if values := [value for name in names if (value := score.value_of(name)) is not None]:
                return values
        return []

    def require_keys(self, scores: Sequence[Score]) -> None:
        """Or a slip in a KEY would let no sample pass."""
        for name in self.rewards:
            reward = _reward_of(name)
            given = [each for each in scores if each.value_of(reward) is not None and not each.failure]
            if given and all(score.value_of(name) is None for score in given):
                raise RolloutError(
                    f"validation.pass_rewards has {name!r}, and {reward} gave no such number. Beside its "
                    f"score, it returned {list(given[0].verdicts[reward].details)}."
                )

    def passes(self, score: Score | None) -> bool:
        values = self.values(score)
        # Parts such as 0.7 + 0.2 + 0.1 add up to just under 1.
        return bool(values) and (min(values) >= self.threshold or math.isclose(min(values), self.threshold))

    def __str__(self) -> str:
        rule = f"A sample passes with {self.threshold:g} or more from {' and '.join(self.rewards)}"
        rule += ", where its row gets that" if self.depends_on_row else ""
        return rule + (f", or else from {' or '.join(self.otherwise)}" if self.otherwise else "")


def find_pass_rule(
    validation: ValidationConfig, sources: Sequence[RewardSource], by_source: RewardsBySource
) -> PassRule | None:
    """None if no reward could tell a right answer, or if it is not clear which and one sample is drawn."""
    lists = by_source.lists(sources)
    if validation.pass_rewards:
        return _named_rule(validation, sources, lists)
    deciding = [_deciding_reward(own, validation.n) for own in lists.values()]
    if not deciding or None in deciding:
        return None
    chosen = [source for source in sources if source in deciding]
    graders = [source.name for source in chosen if source.setting in GRADERS]
    others = [source.name for source in chosen if source.name not in graders]
    return PassRule(graders or others, validation.pass_threshold, others if graders else [], len(chosen) > 1)


def _named_rule(
    validation: ValidationConfig,
    sources: Sequence[RewardSource],
    lists: Mapping[str | None, list[RewardSource]],
) -> PassRule:
    names = [source.name for source in sources]
    name_of = {source.setting: source.name for source in sources} | {name: name for name in names}
    name_of |= {name: name for name in validation.pass_rewards if _reward_of(name) in names}
    if unknown := [name for name in validation.pass_rewards if name not in name_of]:
        raise RolloutError(f"validation.pass_rewards has {unknown[0]!r}. The rewards are {names}.")
    chosen = [name_of[name] for name in validation.pass_rewards]
    for data_source, own in lists.items():
        if not any(source.name in map(_reward_of, chosen) for source in own):
            raise RolloutError(
                f"No sample could pass where data_source is {data_source!r}. Add one of its rewards, "
                f"{[source.name for source in own]}, to validation.pass_rewards."
            )
    return PassRule(chosen, validation.pass_threshold, depends_on_row=len(lists) > 1)


def _reward_of(name: str) -> str:
    return name.partition("/")[0]


def _deciding_reward(sources: Sequence[RewardSource], samples: int) -> RewardSource | None:
    names = [source.name for source in sources]
    sources = [source for source in sources if source.setting != "classifier"]  # it has no natural pass mark
    candidates = [source for source in sources if source.setting in GRADERS] or [
        source for source in sources if source.weight > 0 and not _ABOUT_FORMAT.search(source.name)
    ]
    if len(candidates) == 1:
        return candidates[0]
    if samples > 1 and sources:
        raise RolloutError(
            f"pass@K needs to know which of the rewards {names} tells a right answer. "
            f"Name it, as in validation.pass_rewards={candidates[0].name if candidates else names[0]}."
        )
    return None


def reported_ks(n: int) -> list[int]:
    return sorted({2**power for power in range(n.bit_length())} | {n})


def pass_at_k(n: int, passed: int, k: int) -> float:
    """The chance that k of the n samples, drawn without replacement, include one that passed."""
    draws = math.comb(n, k)
    return (draws - math.comb(n - passed, k)) / draws
