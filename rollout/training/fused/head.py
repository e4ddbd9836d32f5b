"""Log-probs and entropies for the fused layers. Where there is room, the logits are computed only once."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import logsigmoid

from rollout.ops import exact_products
from rollout.ops.kernels import sampling, training_logits
from rollout.training.fused.projections import Gradients, Matrices
from rollout.training.logprobs import LOGITS_PER_SLICE, hide_padding, scales_of
from rollout.training.micro_batches import MicroBatch

TILE_ROWS = 256  # slices are whole tiles of the product


class FusedHead:
    """It gives what `TargetLogprobs` gives."""

    def __init__(
        self,
        module: Any,
        matrices: Matrices,
        temperature: float,
        vocab_limit: int | None = None,
        drawable_ids: int | None = None,
    ) -> None:
        """With the engine's `vocab_limit`, log-probs are summed in its order."""
        self.matrices = matrices
        self.temperature = temperature
        self._module = module
        self._vocab_limit = vocab_limit
        self._drawable_ids = drawable_ids

    @property
    def weight(self) -> torch.Tensor:
        return self.matrices.stacked([self._module.weight])

    def __call__(self, hidden: torch.Tensor, batch: MicroBatch) -> tuple[torch.Tensor, ...]:
        keeps_grad = batch.keeps_logits and torch.is_grad_enabled()
        return _HeadNode.apply(self, batch.targets, keeps_grad, hidden, self._module.weight)

    def slices(self, count: int) -> Iterator[slice]:
        size = max(1, LOGITS_PER_SLICE // self._module.out_features // TILE_ROWS) * TILE_ROWS
        return (slice(first, first + size) for first in range(0, count, size))

    def score(
        self, hidden: torch.Tensor, targets: torch.Tensor, logits_grad: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | float]:
        """It fills `logits_grad` with each log-prob's derivative by its scaled logits."""
        if self._vocab_limit is None:
            logits = torch.mm(hidden, self.weight.T, out_dtype=torch.float32)  # unrounded, as in the engine
        else:
            logits = exact_products.logits(hidden, self.weight, overlap=False)
            temperatures = logits.new_full((len(logits),), self.temperature)
            logprobs = sampling.logprobs_of(logits, targets, temperatures, self._vocab_limit)
        if self.temperature != 1:
            logits.div_(self.temperature)
        padding = hide_padding(logits, self._drawable_ids)
        totals, entropies = training_logits.summarise(logits)
        log_masses = 0.0 if padding is None else logsigmoid(totals - padding)
        if self._vocab_limit is None:
            logprobs = logits.gather(1, targets[:, None])[:, 0] - totals
        else:  # the engine's get the same term, and so keep their equal bits
            logprobs -= log_masses
        if logits_grad is not None:
            training_logits.gradient_into(logits_grad, logits, totals, targets, torch.ones_like(totals))
        return logprobs, entropies, log_masses

    def gradient_with_entropy(
        self, hidden: torch.Tensor, targets: torch.Tensor, scales: torch.Tensor, entropy_scales: torch.Tensor
    ) -> torch.Tensor:
        """The loss's derivative by the logits."""
        logits = torch.mm(hidden, self.weight.T, out_dtype=torch.float32).div_(self.temperature)
        hide_padding(logits, self._drawable_ids)
        totals, entropies = training_logits.summarise(logits)
        entropy = entropies, entropy_scales
        return training_logits.gradient(logits, totals, targets, scales, hidden.dtype, entropy)


class _HeadNode(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        head: FusedHead,
        targets: torch.Tensor,
        keeps_grad: bool,
        hidden: torch.Tensor,
        parameter: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        logprobs, entropies, log_masses = (
            hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3)
        )
        logits_grad = hidden.new_empty(len(hidden), len(parameter)) if keeps_grad else None
        for rows in head.slices(len(hidden)):
            own_grad = None if logits_grad is None else logits_grad[rows]
            logprobs[rows], entropies[rows], log_masses[rows] = head.score(
                hidden[rows], targets[rows], own_grad
            )
        context.head, context.parameter = head, parameter
        context.save_for_backward(hidden, targets, logits_grad)
        context.set_materialize_grads(False)  # most losses leave the entropies out
        context.mark_non_differentiable(log_masses)
        return logprobs, entropies, log_masses

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        head, (hidden, targets, kept) = context.head, context.saved_tensors
        scales, entropy_scales = scales_of(upstream, targets.float(), head.temperature)
        gradients: Gradients = {}
        total = head.matrices.gradient_of(context.parameter, gradients)
        hidden_grad = torch.empty_like(hidden)
        if entropy_scales is not None:  # the kept gradient is that of the log-probs alone
            for rows in head.slices(len(hidden)):
                logits_grad = head.gradient_with_entropy(
                    hidden[rows], targets[rows], scales[rows], entropy_scales[rows]
                )
                hidden_grad[rows] = torch.mm(logits_grad, head.weight, out_dtype=torch.float32)
                torch.addmm(total, logits_grad.T, hidden[rows], out_dtype=torch.float32, out=total)
            return None, None, None, hidden_grad, gradients.get(context.parameter)
        scales = scales[:, None]
        for rows in [slice(None)] if kept is not None and len(kept) else head.slices(len(hidden)):
            logits_grad = kept
            if kept is None:
                logits_grad = hidden.new_empty(len(hidden[rows]), len(total))
                head.score(hidden[rows], targets[rows], logits_grad)
            # The scales go onto the narrow side of each product.
            hidden_grad[rows] = torch.mm(logits_grad, head.weight, out_dtype=torch.float32).mul_(scales[rows])
            scaled = (hidden[rows] * scales[rows]).to(hidden.dtype)
            torch.addmm(total, logits_grad.T, scaled, out_dtype=torch.float32, out=total)
        return None, None, None, hidden_grad, gradients.get(context.parameter)
