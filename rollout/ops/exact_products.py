"""Products in which a row has the same bits among any number of rows: its inputs are summed in one pass."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from rollout.errors import RolloutError
from rollout.ops.kernels import gate
from rollout.ops.kernels.linear import MOST_GATED_ROWS, MOST_ONE_PASS_ROWS, one_pass

CHECKED_ROWS = (1, 16, 32, 40, 100, 300, 1100)


def linear(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    gated: bool,
    overlap: bool = True,
) -> torch.Tensor:
    if gated and bias is None and len(hidden) <= MOST_GATED_ROWS:
        return one_pass(hidden, weight, hidden.dtype, gated=True, overlap=overlap)
    if len(hidden) <= MOST_ONE_PASS_ROWS:  # for so few, cuBLASLt may pick a very slow kernel
        product = one_pass(hidden, weight, hidden.dtype, gated=False, overlap=overlap)
    else:
        with _unsplit_sums():
            product = hidden @ weight.T
    if bias is not None:
        product.add_(bias)
    return gate.gate(product) if gated else product


def logits(hidden: torch.Tensor, weight: torch.Tensor, overlap: bool = True) -> torch.Tensor:
    if len(hidden) <= MOST_ONE_PASS_ROWS:
        return one_pass(hidden, weight, torch.float32, gated=False, overlap=overlap)
    with _unsplit_sums():
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)


def require_equal_bits(layers: Iterable[torch.Tensor], head: torch.Tensor) -> None:
    """cuBLAS does not promise them, so each shape of matrix is tried on this card and this release."""
    generator = torch.Generator(head.device).manual_seed(0)
    products = [(head, partial(logits, weight=head))]
    for weight in {layer.shape: layer for layer in layers}.values():
        for gated in (False, True):
            products.append((weight, partial(linear, weight=weight, bias=None, gated=gated)))
    for weight, multiply in products:
        shape = CHECKED_ROWS[-1], weight.shape[1]
        hidden = torch.randn(shape, generator=generator, device=head.device).to(head.dtype)
        expected = multiply(hidden).nan_to_num()
        for rows in CHECKED_ROWS[:-1]:
            if not torch.equal(multiply(hidden[:rows]).nan_to_num(), expected[:rows]):
                raise RolloutError(
                    f"exact=true cannot be kept here: a product with a matrix of {tuple(weight.shape)} gives "
                    f"other bits for {rows} rows than for {len(expected)}. Use the pinned version of torch."
                )


@contextmanager
def _unsplit_sums() -> Iterator[None]:
    """The settings are the process's, which may also hold someone's trainer, so they are put back."""
    settings, library = torch.backends.cuda.matmul, torch.backends.cuda.preferred_blas_library()
    allowed = (
        settings.allow_bf16_reduced_precision_reduction,
        settings.allow_bf16_reduced_precision_reduction_split_k,
    )
    torch.backends.cuda.preferred_blas_library("cublaslt")
    settings.allow_bf16_reduced_precision_reduction = (False, False)
    try:
        yield
    finally:
        settings.allow_bf16_reduced_precision_reduction = allowed
        torch.backends.cuda.preferred_blas_library(library)
