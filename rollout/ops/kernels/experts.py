"""A mixture of experts in three launches and a sum. The host waits for nothing, so a graph can hold it."""

import torch
import triton
import triton.language as tl

from rollout.ops.backend import ClampedGate, Matrix, Routing
from rollout.ops.kernels.overlap import launch_options, release_next, wait_for_previous
from rollout.ops.kernels.tiled import Routes, multiply


def experts(
    hidden: torch.Tensor,
    scores: torch.Tensor,
    routing: Routing,
    gate_and_up: Matrix,
    down: Matrix,
    clamped: ClampedGate | None = None,
    record: torch.Tensor | None = None,
) -> torch.Tensor:
    count, (tokens, all_experts) = len(down.values), scores.shape
    pairs = tokens * routing.chosen
    outputs = (hidden.new_empty if count == all_experts else hidden.new_zeros)(pairs, hidden.shape[1])
    routes = Routes(
        scores.new_empty(count, tokens, dtype=torch.int32), scores.new_zeros(count, dtype=torch.int32)
    )
    shares, inner = scores.new_empty(pairs), hidden.new_empty(pairs, down.inputs)
    padded = (triton.next_power_of_2(each) for each in (all_experts, routing.chosen))
    _route[(tokens,)](
        scores,
        *routes,
        shares,
        record,
        0 if record is None else record.stride(0),
        *routing,
        count,
        all_experts,
        *padded,
        num_warps=1,
        **launch_options(hidden.device),
    )
    multiply(hidden, gate_and_up, inner, True, routes, clamped=clamped)
    multiply(inner, down, outputs, False, routes, shares, clamped)
    return outputs.view(tokens, routing.chosen, -1).sum(1)


@triton.jit
def _route(
    scores,
    queues,
    counts,
    shares,
    record,
    RECORD_STRIDE: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALISE: tl.constexpr,
    FIRST: tl.constexpr,
    OWN: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_CHOSEN: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    token, expert, choice = tl.program_id(0), tl.arange(0, PADDED_EXPERTS), tl.arange(0, PADDED_CHOSEN)
    wait_for_previous(OVERLAP)
    release_next(OVERLAP)
    score = tl.load(scores + token * EXPERTS + expert, mask=expert < EXPERTS, other=-float("inf"))
    weight = tl.exp(score - tl.max(score))
    total = tl.sum(weight)
    # Even from NaN scores a token picks distinct experts, so that no queue overflows.
    remaining = tl.where(expert < EXPERTS, tl.where(weight >= 0, weight, 0.0), -1.0)
    picked, share = tl.full([PADDED_CHOSEN], -1, tl.int32), tl.zeros([PADDED_CHOSEN], tl.float32)
    for place in tl.static_range(CHOSEN):
        largest, best = tl.max(remaining, 0, return_indices=True)
        picked = tl.where(choice == place, best - FIRST, picked)
        share = tl.where(choice == place, largest / total, share)
        remaining = tl.where(expert == best, -1.0, remaining)
    if RENORMALISE:
        share /= tl.sum(share)

    pair, is_own = token * CHOSEN + choice, (picked >= 0) & (picked < OWN)
    tl.store(shares + pair, share, mask=choice < CHOSEN)
    if record is not None:
        tl.store(record + token * RECORD_STRIDE + choice, picked + FIRST, mask=choice < CHOSEN)
    # The order in a queue varies from run to run, but no row's product depends on its place.
    queue_place = tl.atomic_add(counts + picked, 1, mask=is_own, sem="relaxed")
    tl.store(queues + picked * tl.num_programs(0) + queue_place, pair, mask=is_own)
