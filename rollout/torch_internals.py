"""Every private name of PyTorch that we rely on."""

from typing import Any

import torch


def cuda_allocator(allocate_address: int, free_address: int) -> Any:
    """For a `torch.cuda.MemPool`, from two C function pointers. The public class needs a shared library."""
    return torch._C._cuda_customAllocator(allocate_address, free_address)


def causal_flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    query_starts: torch.Tensor,
    key_starts: torch.Tensor,
    longest_query: int,
    longest_key: int,
    scale: float,
) -> torch.Tensor:
    """The op under `varlen_attn`, whose own arguments differ between releases. It aligns masks at the end."""
    output, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=query_starts,
        cum_seq_k=key_starts,
        max_q=longest_query,
        max_k=longest_key,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
    )
    return output
