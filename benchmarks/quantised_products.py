"""Microseconds for the four products of a layer in each weight format, and in PyTorch's own 4-bit kernel.

A CUDA graph runs several layers, so that no matrix is still in the L2 cache when its turn comes.
"""

from collections.abc import Callable
from functools import partial

import torch
from triton.testing import do_bench_cudagraph

from rollout.ops.gpu import GpuOps
from rollout.ops.int4 import GROUP
from rollout.ops.quantization import quantise

MATRICES = {  # outputs, inputs, and whether it is gated
    "Qwen3-1.7B": [(4096, 2048, False), (2048, 2048, False), (12288, 2048, True), (2048, 6144, False)],
    "Llama-3.1-8B": [(6144, 4096, False), (4096, 4096, False), (28672, 4096, True), (4096, 14336, False)],
}
ROWS, LAYERS = (8, 16, 32, 64, 256, 512), 8
random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def product(kind: str, outputs: int, inputs: int, gated: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    if kind == "torch int4":  # without the gate
        levels = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
        packed, scales = torch._convert_weight_to_int4pack(levels, 8), random(inputs // GROUP, outputs, 2)
        return lambda hidden: torch._weight_int4pack_mm(hidden, packed, GROUP, scales)
    matrix = quantise(random(outputs, inputs), None if kind == "bf16" else kind)
    return partial(GpuOps(matrix.values.device).linear, weight=matrix, bias=None, gated=gated)


def microseconds(products: list[Callable[[torch.Tensor], torch.Tensor]], hidden: list[torch.Tensor]) -> float:
    def run() -> None:
        for multiply, values in zip(products, hidden * LAYERS, strict=True):
            multiply(values)

    return 1e3 * do_bench_cudagraph(run) / LAYERS


def main() -> None:
    print("rows", *ROWS)
    for model, matrices in MATRICES.items():
        for kind in ("bf16", "fp8", "int4", "torch int4"):
            products = [product(kind, *matrix) for matrix in matrices * LAYERS]
            inputs = ([random(rows, size) for _, size, _ in matrices] for rows in ROWS)
            print(model, kind, *(f"{microseconds(products, hidden):.0f}" for hidden in inputs), flush=True)


if __name__ == "__main__":
    main()
