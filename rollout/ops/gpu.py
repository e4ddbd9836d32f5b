"""The GPU's per-token ops: FlashInfer's kernels where it has the right one, and ours otherwise."""

import flashinfer
import torch

from rollout.ops.kernels import rotary, sampling


class GpuOps:
    rotate_and_store = staticmethod(rotary.rotate_and_store)
    sample = staticmethod(sampling.sample)

    def __init__(self, device: torch.device) -> None:
        # The public norm functions choose between CUDA and CuTe kernels by what else is installed.
        # Naming the module means that every install runs the kernels that were tested.
        self._norms = flashinfer.norm.get_norm_module()
        self._overlap_launches = flashinfer.utils.device_support_pdl(device)

    def rms_norm(self, hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        output = torch.empty_like(hidden)
        self._norms.rmsnorm(output, hidden, weight, eps, self._overlap_launches)
        return output

    def add_rms_norm(
        self, hidden: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        self._norms.fused_add_rmsnorm(hidden, residual, weight, eps, self._overlap_launches)
        return hidden

    def silu_and_mul(self, gate_and_up: torch.Tensor) -> torch.Tensor:
        return flashinfer.silu_and_mul(gate_and_up, enable_pdl=self._overlap_launches)

    def logits(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        # Rounding a logit of 20 to bf16 would move its log-prob by up to 0.06.
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
