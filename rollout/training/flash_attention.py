"""A whole packed row's attention in one call of PyTorch's flash kernel, with windows and sinks."""

from typing import Any

import torch

from rollout.memory.torch_internals import causal_flash_attention, causal_flash_attention_gradients
from rollout.ops.backend import AttentionScoring
from rollout.ops.card import AMPERE
from rollout.training.packing import Packing


def suits_flash_attention(
    query: torch.Tensor, value: torch.Tensor, packing: Packing, scoring: AttentionScoring
) -> bool:
    if not query.is_cuda or query.itemsize != 2 or scoring.soft_cap is not None:
        return False
    if scoring.sinks is not None and max(packing.query_lengths) == 1:
        return False  # the kernel then regroups the heads, and with them the log-sum-exp
    has_size = query.shape[2] == value.shape[2] and query.shape[2] in range(8, 257, 8)
    return has_size and torch.cuda.get_device_capability(query.device) >= AMPERE


def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    packing: Packing,
    scoring: AttentionScoring,
    window: int | None,
) -> torch.Tensor:
    """All are [tokens, heads, size], with each run's keys gathered."""
    settings: dict[str, Any] = {
        "query_starts": packing.query_starts,
        "key_starts": packing.key_starts,
        "longest_query": max(packing.query_lengths),
        "longest_key": max(packing.key_lengths),
        "scale": scoring.scale,
        "window": window,
    }
    if scoring.sinks is not None:
        return _WithSinks.apply(query, key, value, scoring.sinks, settings)
    output, _ = causal_flash_attention(query, key, value, **settings)
    return output


class _WithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator.

    So the kernel's own backward pass is right, once it is given the output and log-sum-exp with the sink.
    """

    @staticmethod
    def forward(
        context: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor,
        settings: dict[str, Any],
    ) -> torch.Tensor:
        output, key_log_sums = causal_flash_attention(query, key, value, **settings)
        log_sums = torch.logaddexp(key_log_sums, sinks.float()[:, None]).contiguous()
        output.mul_((key_log_sums - log_sums).exp().T[:, :, None])
        context.save_for_backward(query, key, value, sinks, output, log_sums)
        context.settings = settings
        return output

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, sinks, output, log_sums = context.saved_tensors
        output_grad = upstream[0].contiguous()
        gradients = causal_flash_attention_gradients(
            output_grad, query, key, value, output, log_sums, **context.settings
        )
        sink_weights = (sinks.float()[:, None] - log_sums).exp()
        sinks_grad = -(sink_weights * (output_grad.float() * output).sum(-1).T).sum(1)
        return *gradients, sinks_grad.to(sinks.dtype), None
