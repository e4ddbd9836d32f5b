"""Joins attention over a shared prompt with attention over each row's own suffix, in fp32."""

import torch
import triton
import triton.language as tl


def merge_shared(
    own: tuple[torch.Tensor, torch.Tensor], shared: tuple[torch.Tensor, torch.Tensor], seats: torch.Tensor
) -> torch.Tensor:
    """Each part is (output, base-2 log-sum-exp). `seats` is a row's index in `shared`, or -1."""
    output = own[0]
    rows, heads, head_dim = output.shape
    _merge[(rows,)](*own, *shared, seats, heads, triton.next_power_of_2(heads), head_dim)
    return output


@triton.jit
def _merge(
    own, own_lse, shared, shared_lse, seats, HEADS: tl.constexpr, BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr
):
    row = tl.program_id(0)
    seat = tl.load(seats + row)
    if seat >= 0:
        head = tl.arange(0, BLOCK)[:, None]
        column = tl.arange(0, HEAD_DIM)[None, :]
        exists = head < HEADS
        own_heads, shared_heads = row * HEADS + head, seat * HEADS + head
        lead = tl.load(shared_lse + shared_heads, mask=exists) - tl.load(own_lse + own_heads, mask=exists)
        own_part = tl.load(own + own_heads * HEAD_DIM + column, mask=exists).to(tl.float32)
        shared_part = tl.load(shared + shared_heads * HEAD_DIM + column, mask=exists).to(tl.float32)
        merged = own_part / (1 + tl.exp2(lead)) + shared_part / (1 + tl.exp2(-lead))
        tl.store(own + own_heads * HEAD_DIM + column, merged.to(own.dtype.element_ty), mask=exists)
