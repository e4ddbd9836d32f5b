"""A running softmax over blocks of keys.

Exact mode rests on this. Prefill, decode and the trainer all cut the keys into splits, and those into
blocks, of fixed sizes counted from key 0. Each split starts from nothing, and they are folded in order.
So a query gets the same bits in whichever tile it sits, and whether one program takes its splits or many.
"""

import math

import triton
import triton.language as tl

KEYS, SPLIT_KEYS = tl.constexpr(64), tl.constexpr(512)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a split whose keys are all hidden makes no NaN
LOG2_E = tl.constexpr(math.log2(math.e))
MASS_COLUMNS = tl.constexpr(16)  # the narrowest product
TOTALS_IN_REGISTERS = 2**14


def most_queries(head_dim: int) -> int:
    """In a tile, whose weighted sums of values must stay in registers."""
    return TOTALS_IN_REGISTERS // head_dim


def base_2_scale(head_dim: int, scale: float | None = None) -> float:
    return LOG2_E.value * (scale or head_dim**-0.5)


@triton.jit
def soft_capped(scores, scale, SOFT_CAP: tl.constexpr):
    """Unscaled scores, changed so that the base-2 `scale` makes them the capped ones."""
    if SOFT_CAP is not None:
        cap = SOFT_CAP * LOG2_E / scale
        scores = cap * (2 * tl.sigmoid(scores * (2 / cap)) - 1)
    return scores


@triton.jit
def empty_softmax(QUERIES: tl.constexpr, HEAD_DIM: tl.constexpr, EXACT: tl.constexpr):
    """Each query's largest scaled score, its mass relative to that, and its weighted sum of values."""
    peak = tl.full([QUERIES], NO_PEAK, tl.float32)
    mass = tl.zeros([QUERIES, MASS_COLUMNS if EXACT else 1], tl.float32)
    return peak, mass, tl.zeros([QUERIES, HEAD_DIM], tl.float32)


@triton.jit
def add_block(peak, mass, total, scores, values, scale, EXACT: tl.constexpr):
    """`scores` are unscaled, and -inf where a key is hidden. A block that is all hidden changes no bit."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    # Spelled out, as the compiler would fuse the two in some kernels and not in others.
    shares = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    rescale = tl.exp2(peak - new_peak)[:, None]
    rounded = shares.to(values.dtype)
    if EXACT:  # the order of tl.sum depends on the tile's shape, and that of a product does not
        mass = tl.dot(rounded, tl.full([KEYS, MASS_COLUMNS], 1.0, values.dtype), mass * rescale)
    else:
        mass = mass * rescale + tl.sum(shares, 1, keep_dims=True)
    return new_peak, mass, tl.dot(rounded, values, total * rescale)


@triton.jit
def fold(peak, mass, total, split_peak, split_mass, split_total):
    """Both masses are one column wide. If either side is empty, the other keeps its bits."""
    new_peak = tl.maximum(peak, split_peak)
    share, split_share = tl.exp2(peak - new_peak)[:, None], tl.exp2(split_peak - new_peak)[:, None]
    mass = tl.fma(mass, share, split_mass * split_share)
    return new_peak, mass, tl.fma(total, share, split_total * split_share)


@triton.jit
def one_column(mass):
    return tl.max(mass, 1, keep_dims=True)  # its columns are equal
