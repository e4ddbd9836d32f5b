"""Gives each `data_source` a name in the metrics, so that it has figures of its own, as a named set has."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

from rollout.config.dataset_names import MAX_NAME_LENGTH, unique_name
from rollout.data.prompts import Problem
from rollout.data.splits import is_generated

logger = logging.getLogger(__name__)
MOST_SOURCES = 20
OTHERS = "other_sources"


def with_source_names(
    train: list[Problem], val: list[Problem], mapped: Collection[str]
) -> tuple[list[Problem], list[Problem]]:
    """`mapped` sources come first where there are too many, and then those with the most rows."""
    sources = {problem: problem.example.data_source for problem in train + val}
    counts = Counter(sources.values())
    if len(counts) < 2:  # the overall figures are its own
        return train, val
    # A generated set is one source, and has its figures already.
    ranked = [source for source in counts if source and not is_generated(source)]
    ranked.sort(key=lambda source: (source not in mapped, -counts[source], source))
    if pooled := ranked[MOST_SOURCES:]:
        logger.warning(
            "The rows have %d values of data_source. %d get figures of their own, and the others share "
            "those of %s.",
            *(len(ranked), MOST_SOURCES, OTHERS),
        )

    in_sets: defaultdict[str | None, Counter[str | None]] = defaultdict(Counter)
    for problem, source in sources.items():
        in_sets[problem.dataset][source] += 1
    taken = {name for name in in_sets if name}
    names: dict[str | None, str] = dict.fromkeys(pooled, unique_name(OTHERS, taken))
    taken.update(names.values())
    for source in sorted(ranked[:MOST_SOURCES]):
        stem = re.sub(r"[^\w-]+", "_", source).strip("_")[-MAX_NAME_LENGTH + 4 :] or "source"
        if in_sets.get(stem) != {source: counts[source]}:  # or else that set has the same figures
            names[source] = unique_name(stem, taken)
            taken.add(names[source])

    def named(problems: list[Problem]) -> list[Problem]:
        return [replace(problem, source_name=names.get(sources[problem])) for problem in problems]

    return named(train), named(val)
