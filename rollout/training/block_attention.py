"""One sequence's attention on plain ops, a block of queries at a time, for what no fused kernel computes."""

import torch
from torch.utils.checkpoint import checkpoint

from rollout.ops.backend import AttentionScoring
from rollout.ops.reference import dense_attention

SCORES_PER_BLOCK = 2**25
MOST_QUERIES = 512  # a longer block would mostly score keys that are outside a short window


def attend_in_blocks(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: AttentionScoring, window: int | None
) -> torch.Tensor:
    """All are [tokens, heads, size], and the queries are those of the last keys."""
    window = window or len(key)
    most_keys = min(len(key), window + MOST_QUERIES)
    size = max(1, min(MOST_QUERIES, SCORES_PER_BLOCK // (query.shape[1] * most_keys)))
    outputs, start = [], len(key) - len(query)
    for block in query.split(size):
        seen = slice(max(0, start - window + 1), start + len(block))
        # The backward pass scores each block again, so only one block's scores are ever held.
        inputs = block, key[seen], value[seen], scoring, window
        outputs.append(checkpoint(_attend, *inputs, use_reentrant=False, preserve_rng_state=False))
        start += len(block)
    return torch.cat(outputs)


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: AttentionScoring, window: int
) -> torch.Tensor:
    earlier = len(key) - len(query)
    visible = (
        query.new_ones(len(query), len(key), dtype=torch.bool).tril_(earlier).triu_(earlier - window + 1)
    )
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    return dense_attention(query, key, value, visible, scoring)[0].transpose(0, 1)
