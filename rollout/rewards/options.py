"""Which of `reward_options` go to which reward."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollout.errors import RolloutError
from rollout.rewards.sources import RewardSource

Options = Mapping[str, Any]


def options_for(source: RewardSource, sources: Sequence[RewardSource], options: Options) -> dict[str, Any]:
    """Those for all rewards, and over them those under this one's name."""
    sections = _sections(sources, options)
    shared = {key: value for key, value in options.items() if key not in sections}
    return shared | dict(sections.get(source.name, {}))


def require_all_taken(
    sources: Sequence[RewardSource], taken: Sequence[Sequence[str]], options: Options
) -> None:
    """`taken` has the names of the options that each reward takes."""
    sections = _sections(sources, options)
    for key in options:
        if key not in sections and not any(key in names for names in taken):
            raise RolloutError(
                f"No reward takes reward_options.{key}. Options are keyword arguments of your own "
                f"functions and classes, and the rewards are {[source.name for source in sources]}."
            )
    for source, names in zip(sources, taken, strict=True):
        for key in sections.get(source.name, {}):
            if key not in names:
                raise RolloutError(
                    f"The reward {source.setting} takes no reward_options.{source.name}.{key}."
                )


def _sections(sources: Sequence[RewardSource], options: Options) -> dict[str, Options]:
    names = {source.name for source in sources}
    return {key: value for key, value in options.items() if key in names and isinstance(value, Mapping)}
