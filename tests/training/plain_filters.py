"""Which tokens the filters keep, by transformers' own processors."""

import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


def kept_by(params, logits):
    """`logits` are after the temperature."""
    warpers = [TopKLogitsWarper(params.top_k)] if params.top_k > 0 else []
    warpers += [TopPLogitsWarper(params.top_p), MinPLogitsWarper(params.min_p)]
    scores = logits.detach().to(torch.float64)
    for warper in warpers:
        scores = warper(None, scores)
    return scores.isfinite()
