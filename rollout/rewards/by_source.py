"""`reward_by_source`: which of a run's rewards each row gets."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rollout.config import EvalConfig, TrainConfig
from rollout.config.training import DEFAULT_REWARD
from rollout.data.examples import Example
from rollout.errors import RolloutError, list_some
from rollout.rewards.sources import RewardSource, find_rewards

logger = logging.getLogger(__name__)
MOST_LISTED = 20


@dataclass(frozen=True)
class RewardsBySource:
    """Rewards are known by their names in metrics. Without `reward_by_source`, every row gets them all."""

    left_out: Mapping[str | None, frozenset[str]] = field(default_factory=dict)
    """For each `data_source` that the rows have, the rewards that it does not get."""
    note: str | None = None
    """For the start of a job."""

    def applies(self, reward: str, example: Example) -> bool:
        return not self.left_out or reward not in self.left_out[example.data_source]

    def lists(self, rewards: Sequence[RewardSource]) -> dict[str | None, list[RewardSource]]:
        """The rewards of each `data_source` that has any."""
        lists = {
            source: [reward for reward in rewards if reward.name not in names]
            for source, names in (self.left_out or {None: frozenset()}).items()
        }
        return {source: own for source, own in lists.items() if own}


def find_all_rewards(config: TrainConfig) -> list[RewardSource]:
    """One for each of `config.all_rewards`. A reward has one weight, whichever rows get it."""
    weights = config.reward_weights or []
    return find_rewards(config.all_rewards, weights + [1.0] * (len(config.all_rewards) - len(weights)))


def choose_by_source(
    config: TrainConfig, rewards: list[RewardSource], examples: Iterable[Example]
) -> tuple[list[RewardSource], RewardsBySource]:
    """`rewards` are those of `find_all_rewards`. Training drops the default one if no row gets it."""
    if not config.reward_by_source:
        return rewards, RewardsBySource()
    counts = Counter(example.data_source for example in examples)
    _require_found(config, counts)
    used = {setting for source in counts for setting in config.rewards_of(source)}
    pairs = list(zip(config.all_rewards, rewards, strict=True))
    unused = [setting for setting in config.reward if setting not in used]
    if unused and not isinstance(config, EvalConfig):  # which may be given only some of a run's sources
        if config.reward != [DEFAULT_REWARD]:
            raise RolloutError(
                f"No row would get reward={unused[0]}, as reward_by_source gives every row others. "
                "Leave it out, or add it to a source's list."
            )
        pairs = pairs[1:]
    left_out = {
        source: frozenset(each.name for setting, each in pairs if setting not in config.rewards_of(source))
        for source in counts
    }
    lines = (
        f"{source or 'none'} ({count} rows) gets {' and '.join(config.rewards_of(source)) or 'no reward'}"
        for source, count in counts.most_common()
    )
    note = f"By data_source, {list_some(lines, MOST_LISTED)}"
    return [reward for _, reward in pairs], RewardsBySource(left_out, note)


def _require_found(config: TrainConfig, counts: Mapping[str | None, int]) -> None:
    if not (missing := [source for source in config.reward_by_source if source not in counts]):
        return
    found = list_some(sorted(repr(source) for source in counts if source), MOST_LISTED)
    message = f"reward_by_source names {list_some(map(repr, missing))}, which no row has as its data_source. "
    message += f"The rows have {found}." if found else "No row has anything in that column."
    if not isinstance(config, EvalConfig):
        raise RolloutError(message)
    logger.warning(message)  # a run's settings may be given as they are, to evaluate on other rows
