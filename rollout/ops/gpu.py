"""The GPU's per-token ops: cuBLAS and fla where they have the right kernel, and ours otherwise."""

import numpy as np
import torch
import torch.nn.functional as F

from rollout.ops import exact_products
from rollout.ops.backend import DeltaInputs, Matrix, upload
from rollout.ops.card import card_of
from rollout.ops.kernels import (
    convolution,
    delta,
    drafts,
    experts,
    gate,
    linear,
    low_rank,
    norm,
    quantised,
    rotary,
    sampling,
    tiled,
    verification,
)


class GpuDrafter:
    propose = staticmethod(drafts.propose)
    allot = staticmethod(verification.allot)
    lay_out = staticmethod(verification.lay_out)
    accept = staticmethod(verification.accept)
    learn = staticmethod(drafts.learn)


class GpuOps:
    experts = staticmethod(experts.experts)
    rms_norm = staticmethod(norm.rms_norm)
    add_rms_norm = staticmethod(norm.add_rms_norm)
    rotate_and_store = staticmethod(rotary.rotate_and_store)
    sample = staticmethod(sampling.sample)
    logprobs_of = staticmethod(sampling.logprobs_of)
    convolve_step = staticmethod(convolution.convolve_step)
    delta_step = staticmethod(delta.delta_step)

    def __init__(self, device: torch.device) -> None:
        self._is_hopper = card_of(device).is_hopper  # only there are our products known to beat cuBLAS

    def linear(
        self, hidden: torch.Tensor, weight: Matrix, bias: torch.Tensor | None, gated: bool, gelu: bool = False
    ) -> torch.Tensor:
        if weight.scales is not None and len(hidden) > tiled.MOST_ROWS:
            weight = Matrix(quantised.widen(weight, hidden.dtype), None, weight.adapter)
        values, adapter = weight.values, weight.adapter
        suits_ours = self._is_hopper and bias is None and values.is_contiguous()
        if weight.scales is not None:
            if not gelu:
                return tiled.scaled_linear(hidden, weight, gated, bias)
            product = tiled.scaled_linear(hidden, weight, False, bias)
        elif suits_ours and len(hidden) <= linear.most_rows(values, gated, adapter):
            return linear.linear(hidden, values, gated, gelu, adapter)
        elif suits_ours and gated and len(hidden) <= linear.MOST_GATED_ROWS:
            return linear.one_pass(hidden, values, hidden.dtype, gated=True, gelu=gelu, adapter=adapter)
        elif adapter is None:
            product = F.linear(hidden, values, bias)
        elif gated:
            return low_rank.expand(hidden, adapter, F.linear(hidden, values, bias), True, gelu)
        else:
            product = low_rank.expand(hidden, adapter, self.logits(hidden, values), False)
            if bias is not None:
                product.add_(bias)
        return gate.gate(product, gelu) if gated else product

    def delta_chunks(
        self, inputs: DeltaInputs, states: torch.Tensor, starts: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # slow to import

        starts = starts.astype(np.int64)
        output, final_states = chunk_gated_delta_rule(
            *(each[None].contiguous() for each in inputs.split(states)),
            g=inputs.log_decays[None],
            beta=inputs.rates[None],
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=upload(starts, states.device),
            cu_seqlens_cpu=torch.from_numpy(starts),
        )
        return output[0], final_states

    def logits(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        # Rounding a logit of 20 to bf16 would move its log-prob by up to 0.06.
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)


class ExactOps(GpuOps):
    def linear(
        self, hidden: torch.Tensor, weight: Matrix, bias: torch.Tensor | None, gated: bool, gelu: bool = False
    ) -> torch.Tensor:
        return exact_products.linear(hidden, weight.values, bias, gated=gated)

    def logits(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return exact_products.logits(hidden, weight)
