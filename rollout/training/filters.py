"""Which tokens `top_k`, `top_p` and `min_p` keep, worked out again from the trainer's own logits."""

import math
from dataclasses import replace
from typing import Any

import torch

from rollout.errors import RolloutError
from rollout.training.sequences import TokenSequence
from rollout.types import Filters

FIRST_CANDIDATES, CANDIDATES_FACTOR = 1024, 8
VALUES_PER_SORT = 2**23  # each takes about 40 bytes meanwhile


def require_filter_support(trainer_class: Any) -> None:
    if not trainer_class.supports_filters:
        raise RolloutError(
            f"Samples that are drawn with top_k, top_p or min_p need a trainer with supports_filters = True, "
            f"which {trainer_class.__name__} lacks. To train as if they were unfiltered, set "
            "algorithm.correct_filters=false."
        )


def with_filters(sequences: list[TokenSequence], default: Filters | None) -> list[TokenSequence]:
    """Those that name no filters get the default. Without a default, none keeps any."""

    def settled(sequence: TokenSequence) -> TokenSequence:
        filters = default if default is None or sequence.filters is None else sequence.filters
        return sequence if bool(filters) == bool(sequence.filters) else replace(sequence, filters=filters)

    return list(map(settled, sequences))


def lowest_kept_logits(logits: torch.Tensor, totals: torch.Tensor, filters: Filters) -> torch.Tensor:
    """For each row, whose log-sum-exp is in `totals`. The filters apply in the engine's order."""
    top_k, top_p, min_p = filters
    cutoffs = torch.full_like(totals, -math.inf)
    if 0 < top_k < logits.shape[1]:
        parts = logits.split(_rows_per_sort(top_k))
        cutoffs = torch.cat([_among_top_k(part.topk(top_k).values, top_p) for part in parts])
    elif top_p < 1:
        cutoffs = _among_all(logits, totals, top_p, FIRST_CANDIDATES)
    return cutoffs.maximum(logits.amax(1) + math.log(min_p)) if min_p else cutoffs


def _among_top_k(likeliest: torch.Tensor, top_p: float) -> torch.Tensor:
    return (
        _last_needed(likeliest, likeliest.logsumexp(1), top_p)[0] if top_p < 1 else likeliest[:, -1].clone()
    )


def _among_all(logits: torch.Tensor, totals: torch.Tensor, top_p: float, count: int) -> torch.Tensor:
    """Most rows reach `top_p` within a few tokens, so only the others have more than `count` sorted."""
    width = logits.shape[1]
    cutoffs, falls_short = _last_needed(logits.topk(min(count, width)).values, totals, top_p)
    if count < width and falls_short.any():
        # They are copied, so no more are taken at a time than could be sorted whole.
        for rows in falls_short.nonzero()[:, 0].split(_rows_per_sort(width)):
            cutoffs[rows] = _among_all(logits[rows], totals[rows], top_p, count * CANDIDATES_FACTOR)
    return cutoffs


def _last_needed(
    likeliest: torch.Tensor, totals: torch.Tensor, top_p: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of logits in falling order, the one that brings their mass to `top_p`, and whether none does."""
    count = likeliest.shape[1]
    places = ((likeliest - totals[:, None]).exp_().cumsum_(1) < top_p).sum(1)
    return likeliest.gather(1, places.clamp(max=count - 1)[:, None])[:, 0], places == count


def _rows_per_sort(count: int) -> int:
    return max(1, VALUES_PER_SORT // count)
