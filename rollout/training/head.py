"""Log-probs and entropies from hidden states, in slices of rows, so that no batch of fp32 logits is held."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.functional import logsigmoid

from rollout.training.filters import lowest_kept_logits
from rollout.training.matrices import Gradients, Matrices, add_product
from rollout.types import Filters

LOGITS_PER_SLICE = 2**28
TILE_ROWS = 256  # slices are whole tiles of the product
NEVER = -1e15  # a logit whose chance is 0, and whose square is still finite


class TargetScores(NamedTuple):
    """Each has one entry for each target."""

    logprobs: torch.Tensor
    """Over the tokens that any filters keep."""
    entropies: torch.Tensor
    """Before any filters."""
    full_logprobs: torch.Tensor
    """Over every id, drawable or not, as the engine's are. It has no gradient."""


@dataclass(frozen=True)
class Head:
    """The logits are `cap * tanh(scale * linear(hidden) / cap) / temperature`."""

    linear: Any
    temperature: float
    scale: float = 1.0
    cap: float | None = None
    drawable_ids: int | None = None
    """If given, the distribution is over that many ids, and not over the whole head."""
    matrices: Matrices | None = None
    is_fused: bool = False
    exact_vocab_limit: int | None = None
    """In exact mode, the engine's limit. Log-probs are then summed in the engine's order."""
    filters: Filters | None = None

    def __call__(
        self, hidden: torch.Tensor, targets: torch.Tensor, keeps_logits: bool = False
    ) -> TargetScores:
        """With `keeps_logits`, the backward pass of a bare product need not compute them again."""
        is_bare = self.cap is None and self.linear.bias is None
        keeps = keeps_logits and is_bare and self._uses_kernels(hidden) and torch.is_grad_enabled()
        hidden = hidden.to(self.weight.dtype)
        bias = None if self.linear.bias is None else self.linear.bias.to(hidden.dtype)
        return TargetScores(*_HeadNode.apply(self, targets, keeps, hidden, self.linear.weight, bias))

    @property
    def weight(self) -> torch.Tensor:
        return self.matrices.stacked([self.linear.weight]) if self.matrices else self.linear.weight

    def slices(self, count: int) -> Iterator[slice]:
        size = max(1, LOGITS_PER_SLICE // len(self.linear.weight))
        size = size // TILE_ROWS * TILE_ROWS or size
        return (slice(first, first + size) for first in range(0, count, size))

    def logits(self, products: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """In place."""
        if bias is not None:
            products += bias
        if self.temperature != self.scale:
            products /= self.temperature / self.scale
        if self.cap is not None:
            bound = self.cap / self.temperature
            products.div_(bound).tanh_().mul_(bound)
        return products

    def hide_padding(self, logits: torch.Tensor) -> torch.Tensor | None:
        """Takes out the ids that are never drawn, in place. Returns their log-sum-exp, if there are any."""
        if self.drawable_ids is None or self.drawable_ids >= logits.shape[1]:
            return None
        log_sums = logits[:, self.drawable_ids :].logsumexp(-1)
        logits[:, self.drawable_ids :] = NEVER
        return log_sums

    def cutoffs(self, logits: torch.Tensor, totals: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Each row's lowest kept logit. The sampler kept the target, even if these weights would not."""
        assert self.filters is not None
        lowest = lowest_kept_logits(logits, totals, self.filters)
        return lowest.minimum(logits.gather(1, targets[:, None])[:, 0])

    def operations(self, hidden: torch.Tensor) -> Any:
        if not self._uses_kernels(hidden):
            return _TorchOperations
        from rollout.ops.kernels import training_logits  # a CPU install has no Triton

        return training_logits

    def products(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if self.exact_vocab_limit is None:
            return _product(hidden, weight.T)
        from rollout.ops import exact_products

        return exact_products.logits(hidden, weight, overlap=False)

    def exact_logprobs(self, products: torch.Tensor, targets: torch.Tensor) -> torch.Tensor | None:
        if self.exact_vocab_limit is None:
            return None
        from rollout.ops.kernels import sampling

        temperatures = products.new_full((len(products),), self.temperature)
        return sampling.logprobs_of(products, targets, temperatures, self.exact_vocab_limit)

    def _uses_kernels(self, hidden: torch.Tensor) -> bool:
        return hidden.is_cuda or self.is_fused


class _Distribution(NamedTuple):
    """What the backward pass needs of one distribution over each row, with the upstream gradients."""

    totals: torch.Tensor
    cutoffs: torch.Tensor | None
    scales: torch.Tensor
    entropy_scales: torch.Tensor | None


class _HeadNode(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        head: Head,
        targets: torch.Tensor,
        keeps: bool,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> tuple[torch.Tensor, ...]:
        operations = head.operations(hidden)
        logprobs, entropies, full, totals = (
            hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(4)
        )
        cutoffs = torch.empty_like(totals) if head.filters else None
        kept_totals = torch.empty_like(totals) if head.filters else totals
        # Each log-prob's gradient by its logits, which takes half of their memory.
        kept = hidden.new_empty(len(hidden), len(weight)) if keeps else None
        for rows in head.slices(len(hidden)):
            products = head.products(hidden[rows], head.weight)
            exact = head.exact_logprobs(products, targets[rows])
            logits = head.logits(products, bias)
            padding = head.hide_padding(logits)
            totals[rows], entropies[rows] = operations.summarise(logits)
            log_masses = 0.0 if padding is None else logsigmoid(totals[rows] - padding)
            if exact is None:
                logprobs[rows] = logits.gather(1, targets[rows, None])[:, 0] - totals[rows]
                full[rows] = logprobs[rows] + log_masses
            else:
                logprobs[rows], full[rows] = exact - log_masses, exact
            if cutoffs is not None:
                cutoffs[rows] = head.cutoffs(logits, totals[rows], targets[rows])
                _hide_below(logits, cutoffs[rows])
                kept_totals[rows] = operations.summarise(logits)[0]
                logprobs[rows] = logits.gather(1, targets[rows, None])[:, 0] - kept_totals[rows]
            if kept is not None:
                ones = torch.ones_like(totals[rows])
                operations.gradient_into(kept[rows], logits, kept_totals[rows], targets[rows], ones)
            del products, logits  # or two slices would be held at once
        context.head, context.parameter = head, weight
        context.save_for_backward(hidden, bias, targets, totals, entropies, kept, kept_totals, cutoffs)
        context.set_materialize_grads(False)  # most losses leave the entropies out
        context.mark_non_differentiable(full)
        return logprobs, entropies, full

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        head, parameter = context.head, context.parameter
        hidden, bias, targets, totals, entropies, kept, kept_totals, cutoffs = context.saved_tensors
        scales, entropy_scales = (
            None if each is None else (each / (head.temperature / head.scale)).contiguous()
            for each in upstream[:2]
        )
        scales = torch.zeros_like(totals) if scales is None else scales
        gradients: Gradients = {}
        weight, weight_total = head.weight if head.matrices else parameter, None
        if context.needs_input_grad[4] and head.matrices:
            weight_total = head.matrices.gradient_of(parameter, gradients)
        elif context.needs_input_grad[4]:
            weight_total = gradients[parameter] = torch.zeros_like(parameter, dtype=torch.float32)
        if kept is not None and len(kept) and entropy_scales is None:
            # The scales go onto the narrow side of each product.
            if weight_total is not None:
                add_product(weight_total, kept.T, (hidden * scales[:, None]).to(hidden.dtype))
            hidden_grad = _product(kept, weight).mul_(scales[:, None]).to(hidden.dtype)
            return None, None, None, hidden_grad, gradients.get(parameter), None

        distributions = [_Distribution(kept_totals, cutoffs, scales, entropy_scales)]
        if cutoffs is not None and entropy_scales is not None:  # the entropy is of the unfiltered one
            distributions = [
                _Distribution(kept_totals, cutoffs, scales, None),
                _Distribution(totals, None, torch.zeros_like(scales), entropy_scales),
            ]
        hidden_grad = torch.zeros_like(hidden)
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if context.needs_input_grad[5] else None
        for rows, each in itertools.product(head.slices(len(hidden)), distributions):
            if each.cutoffs is None:
                logits = head.logits(_product(hidden[rows], weight.T), bias)
            else:  # a cutoff is one of the forward pass's logits, so these must have the same bits
                logits = head.logits(head.products(hidden[rows], weight), bias)
                _hide_below(logits, each.cutoffs[rows])
            head.hide_padding(logits)
            entropy = None if each.entropy_scales is None else (entropies[rows], each.entropy_scales[rows])
            logits_grad = head.operations(hidden).gradient(
                logits, each.totals[rows], targets[rows], each.scales[rows], hidden.dtype, entropy
            )
            if head.cap is not None:  # tanh's derivative is 1 - tanh squared
                logits_grad *= logits.div_(head.cap / head.temperature).square_().neg_().add_(1)
            hidden_grad[rows] += _product(logits_grad, weight)
            if weight_total is not None:
                add_product(weight_total, logits_grad.T, hidden[rows])
            if bias_grad is not None:
                bias_grad += logits_grad.sum(0, dtype=torch.float32)
            del logits, logits_grad
        return None, None, None, hidden_grad, gradients.get(parameter), bias_grad


def _hide_below(logits: torch.Tensor, cutoffs: torch.Tensor) -> None:
    logits.masked_fill_(logits < cutoffs[:, None], NEVER)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """In fp32, and on a GPU unrounded, as the engine's logits are."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return (left @ right).float()


class _TorchOperations:
    """Those of `ops.kernels.training_logits`, for a CPU."""

    @staticmethod
    def summarise(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        totals = logits.logsumexp(-1)
        logprobs = logits - totals[:, None]
        return totals, -logprobs.exp().mul_(logprobs).sum(-1)

    @staticmethod
    def gradient(
        logits: torch.Tensor,
        totals: torch.Tensor,
        targets: torch.Tensor,
        scales: torch.Tensor,
        dtype: torch.dtype,
        entropy: tuple[torch.Tensor, torch.Tensor] | None,
    ) -> torch.Tensor:
        """By the logits, a log-prob's is one-hot minus p, and the entropy H's is -p (log p + H)."""
        logprobs, factors = logits - totals[:, None], scales[:, None]
        if entropy is not None:
            entropies, entropy_scales = entropy
            factors = (logprobs + entropies[:, None]).mul_(entropy_scales[:, None]).add_(factors)
        gradient = logprobs.exp_().mul_(factors).neg_()
        return gradient.scatter_add_(1, targets[:, None], scales[:, None]).to(dtype)
