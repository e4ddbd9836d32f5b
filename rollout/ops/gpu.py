"""The GPU's per-token ops: FlashInfer's kernels where it has the right one, and ours otherwise."""

import flashinfer
import torch
import torch.nn.functional as F

from rollout.ops.kernels import linear, norm, rotary, sampling


class GpuOps:
    add_rms_norm = staticmethod(norm.add_rms_norm)
    rotate_and_store = staticmethod(rotary.rotate_and_store)
    sample = staticmethod(sampling.sample)

    def __init__(self, device: torch.device) -> None:
        # The public norm functions choose between CUDA and CuTe kernels by what else is installed.
        # Naming the module means that every install runs the kernels that were tested.
        self._norms = flashinfer.norm.get_norm_module()
        self._is_hopper = torch.cuda.get_device_capability(device)[0] == 9  # what our product is tuned for
        self._overlap_launches = flashinfer.utils.device_support_pdl(device)

    def rms_norm(self, hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        output = torch.empty_like(hidden)
        self._norms.rmsnorm(output, hidden, weight, eps, self._overlap_launches)
        return output

    def linear(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool
    ) -> torch.Tensor:
        if len(hidden) <= linear.MOST_ROWS and bias is None and self._is_hopper:
            return linear.linear(hidden, weight, gated)
        product = F.linear(hidden, weight, bias)
        return flashinfer.silu_and_mul(product, enable_pdl=self._overlap_launches) if gated else product

    def logits(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        # Rounding a logit of 20 to bf16 would move its log-prob by up to 0.06.
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
