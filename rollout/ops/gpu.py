"""The GPU's per-token ops: FlashInfer's kernels where it has the right one, and ours otherwise."""

import flashinfer
import torch
import torch.nn.functional as F

from rollout.ops.kernels import linear, norm, rotary, sampling


class GpuOps:
    rms_norm = staticmethod(norm.rms_norm)
    add_rms_norm = staticmethod(norm.add_rms_norm)
    rotate_and_store = staticmethod(rotary.rotate_and_store)
    sample = staticmethod(sampling.sample)

    def __init__(self, device: torch.device) -> None:
        self._is_hopper = torch.cuda.get_device_capability(device)[0] == 9  # what our product is tuned for

    def linear(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool
    ) -> torch.Tensor:
        if len(hidden) <= linear.MOST_ROWS and bias is None and self._is_hopper:
            return linear.linear(hidden, weight, gated)
        product = F.linear(hidden, weight, bias)
        return flashinfer.silu_and_mul(product) if gated else product

    def logits(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        # Rounding a logit of 20 to bf16 would move its log-prob by up to 0.06.
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
