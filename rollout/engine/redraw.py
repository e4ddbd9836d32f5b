"""Structured output on the device: a token that its grammar rules out is drawn again, with the same noise.

That follows the step's graph, which so stays as it is. With Gumbel noise, the result is a draw from the
model's distribution over the allowed tokens.
"""

import math
from typing import NamedTuple

import torch

from rollout.ops.backend import Ops, SamplingRows

LEAST_FREE_MASS = 0.99  # a token counts as constrained if its grammar allowed less of the probability
ROWS_AT_ONCE = 128  # bounds the copies of the logits


class Redrawn(NamedTuple):
    tokens: torch.Tensor
    logprobs: torch.Tensor
    """The model's own, as without a grammar."""
    is_constrained: torch.Tensor


def redraw(
    ops: Ops,
    logits: torch.Tensor,
    masks: torch.Tensor,
    rows: SamplingRows,
    vocab_limit: int,
    drawn: torch.Tensor,
    logprobs: torch.Tensor,
) -> Redrawn:
    """`masks` has a bit for each allowed token. Nothing here waits for the device."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=masks.device)
    is_banned = ((masks[:, :, None] & bits) == 0).flatten(1)[:, :vocab_limit]
    masked = logits.clone()
    masked[:, :vocab_limit].masked_fill_(is_banned, -math.inf)
    tokens, among_allowed = torch.empty_like(drawn), torch.empty_like(logprobs)
    ops.sample(masked, rows, vocab_limit, (tokens, among_allowed))
    among_all = ops.logprobs_of(logits, tokens, rows.temperature, vocab_limit)
    # An allowed draw stays, whatever the filters or the rounding of these logits would now make of it.
    is_replaced = is_banned.gather(1, drawn.long()[:, None])[:, 0] & logprobs.isfinite()
    return Redrawn(
        torch.where(is_replaced, tokens, drawn),
        torch.where(is_replaced, among_all, logprobs),
        among_all - among_allowed < math.log(LEAST_FREE_MASS),
    )
