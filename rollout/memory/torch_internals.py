"""Every private name of PyTorch that we rely on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def cuda_allocator(allocate_address: int, free_address: int) -> Any:
    """For a `torch.cuda.MemPool`, from two C function pointers. The public class needs a shared library."""
    return torch._C._cuda_customAllocator(allocate_address, free_address)


def use_expandable_segments() -> None:
    """From now on. The public way is an environment variable, which is read only as CUDA starts."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


@contextmanager
def parameters_replaced(tensors: Mapping[tuple[Any, str], torch.Tensor]) -> Iterator[None]:
    """Each by its module and name. The public `functional_call` cannot be used inside a module's own call."""
    originals = {(module, name): module._parameters[name] for module, name in tensors}
    try:
        for (module, name), tensor in tensors.items():
            module._parameters[name] = tensor
        yield
    finally:
        for (module, name), original in originals.items():
            module._parameters[name] = original


def causal_flash_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **settings: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """The op under `varlen_attn`, whose own arguments differ between releases. It aligns masks at the end.

    Returns the output, and the scores' log-sum-exp as [heads, queries], through which no gradient flows.
    """
    output, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, return_debug_mask=False, **_flash_keywords(**settings)
    )
    return output, log_sums


def causal_flash_attention_gradients(
    upstream: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output: torch.Tensor,
    log_sums: torch.Tensor,
    **settings: Any,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """By the query, the key and the value. It takes each weight to be exp(score - log_sums)."""
    return torch.ops.aten._flash_attention_backward(
        upstream,
        query,
        key,
        value,
        output,
        log_sums,
        rng_state=torch.empty(2, dtype=torch.uint64, device=query.device),  # only dropout reads it
        unused=torch.empty(0, device=query.device),
        **_flash_keywords(**settings),
    )


def _flash_keywords(
    *,
    query_starts: torch.Tensor,
    key_starts: torch.Tensor,
    longest_query: int,
    longest_key: int,
    scale: float,
    window: int | None = None,
) -> dict[str, Any]:
    """Our window counts the query's own token, and theirs does not."""
    return {
        "cum_seq_q": query_starts,
        "cum_seq_k": key_starts,
        "max_q": longest_query,
        "max_k": longest_key,
        "dropout_p": 0.0,
        "is_causal": True,
        "scale": scale,
        **({} if window is None else {"window_size_left": window - 1, "window_size_right": 0}),
    }
