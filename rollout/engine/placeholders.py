"""Sampling that never draws a placeholder, which in a later prompt or a trainer would stand for an image."""

import math

import torch
from torch.nn.functional import softplus

from rollout.ops.backend import Ops, SamplingRows


def sample_without(
    placeholders: torch.Tensor,
    ops: Ops,
    logits: torch.Tensor,
    rows: SamplingRows,
    vocab_limit: int,
    out: tuple[torch.Tensor, torch.Tensor],
) -> None:
    """As `Ops.sample`. Unfiltered log-probs stay over the whole vocabulary, as any trainer's are."""
    left_out = logits.index_select(1, placeholders)
    ops.sample(logits.index_fill_(1, placeholders, -math.inf), rows, vocab_limit, out)
    drawn, logprobs = out
    temperatures = rows.temperature.masked_fill(rows.temperature == 0, 1)[:, None]
    # The log of the placeholders' mass over that of all other tokens.
    odds = ((left_out - logits.gather(1, drawn.long()[:, None])) / temperatures).logsumexp(1) + logprobs
    logprobs -= softplus(odds).masked_fill_(rows.filtered_logprobs != 0, 0)
