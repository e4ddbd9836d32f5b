"""A decode step of the gated delta rule, on states that stay in their slots.

fla's own kernel wants the states gathered, which would triple the traffic that bounds this step.
"""

import torch
import triton
import triton.language as tl

from rollout.ops.backend import NORM_EPS, DeltaInputs
from rollout.ops.kernels.convolution import read_run

VALUES_PER_PROGRAM = 32


def delta_step(
    inputs: DeltaInputs,
    states: torch.Tensor,
    slots: torch.Tensor,
    is_new: torch.Tensor,
    runs: torch.Tensor | None = None,
) -> torch.Tensor:
    _, heads, key_dim, value_dim = states.shape
    tokens, width = inputs.channels.shape
    # Padding is in no run, and must stay finite.
    allocate = inputs.channels.new_empty if runs is None else inputs.channels.new_zeros
    output = allocate(tokens, heads, value_dim)
    _delta_step[triton.cdiv(value_dim, VALUES_PER_PROGRAM), heads, len(slots)](
        *(each.contiguous() for each in inputs),
        states,
        slots,
        is_new,
        runs,
        output,
        key_dim**-0.5,
        NORM_EPS,
        SLOT_STRIDE=states.stride(0),
        KEY_HEADS=(width - heads * value_dim) // (2 * key_dim),
        HEADS=heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEYS=triton.next_power_of_2(key_dim),
        VALUES=VALUES_PER_PROGRAM,
    )
    return output


@triton.jit
def _delta_step(
    channels,
    log_decays,
    rates,
    states,
    slots,
    is_new,
    runs,
    output,
    scale,
    eps,
    SLOT_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    if runs is None:
        first, count, kept = row, 1, 1
    else:
        first, count, kept = read_run(runs, row)
        if count == 0:
            return
    line, column = tl.arange(0, KEYS), tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    has_line, has_column = line < KEY_DIM, column < VALUE_DIM
    slot = tl.load(slots + row).to(tl.int64)
    states += slot * SLOT_STRIDE + (head * KEY_DIM + line[:, None]) * VALUE_DIM + column[None, :]
    exists = has_line[:, None] & has_column[None, :]
    state = tl.where(tl.load(is_new + row), 0.0, tl.load(states, mask=exists, other=0.0))

    for step in range(count):
        token = first + step
        own = channels + token * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
        queries = own + head // (HEADS // KEY_HEADS) * KEY_DIM + line
        query = tl.load(queries, mask=has_line, other=0.0).to(tl.float32)
        key = tl.load(queries + KEY_HEADS * KEY_DIM, mask=has_line, other=0.0).to(tl.float32)
        values = own + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column
        value = tl.load(values, mask=has_column, other=0.0).to(tl.float32)
        query *= tl.rsqrt(tl.sum(query * query) + eps) * scale
        key *= tl.rsqrt(tl.sum(key * key) + eps)

        state *= tl.exp(tl.load(log_decays + token * HEADS + head))
        correction = (value - tl.sum(state * key[:, None], 0)) * tl.load(rates + token * HEADS + head)
        state += key[:, None] * correction[None, :]
        if step + 1 == kept:
            tl.store(states, state, mask=exists)
        result = tl.sum(state * query[:, None], 0).to(output.dtype.element_ty)
        tl.store(output + (token * HEADS + head) * VALUE_DIM + column, result, mask=has_column)
