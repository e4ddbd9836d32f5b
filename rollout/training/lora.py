"""A LoRA adapter's parameters, on a transformers model's own modules and under the names that peft gives."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from rollout.models.adapter import AdapterSpec, Target
from rollout.weights.adapter_layout import factor_of

ADAPTER = "default"


class Factors(NamedTuple):
    """As peft lays them out."""

    a: torch.Tensor
    b: torch.Tensor
    target: Target

    def rounded(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Down and up, with the values that the engine holds."""
        target = self.target
        return target.unstack_a(self.a).to(dtype), (target.unstack_b(self.b) * target.scale).to(dtype)


class Adapter:
    def __init__(self, model: Any, spec: AdapterSpec, stored: Mapping[str, torch.Tensor] | None) -> None:
        """Adds the parameters to `model`, in fp32. Without `stored` values, it begins with no effect."""
        self.spec = spec
        self._holders: dict[str, tuple[Any, Any]] = {}
        self._at_start: dict[str, Factors] = {}
        self._is_reference = False
        values = {factor_of(name): tensor for name, tensor in (stored or {}).items()}
        for name, target in spec.targets.items():
            layer = spec.layer_name(name)
            factors = (values[layer, "A"], values[layer, "B"]) if stored else _new_factors(target)
            self._holders[name] = (
                _hold(model, f"{layer}.lora_A.{ADAPTER}", factors[0]),
                _hold(model, f"{layer}.lora_B.{ADAPTER}", factors[1]),
            )
            if stored:
                self._at_start[name] = Factors(*factors, target)

    def factors(self, name: str) -> Factors | None:
        """Of a target, at this moment: FSDP swaps the parameters around each layer's pass."""
        if name not in self._holders:
            return None
        a, b = (holder.weight for holder in self._holders[name])
        if not self._is_reference:
            return Factors(a, b, self.spec.targets[name])
        start = self._at_start.get(name)
        return start and Factors(start.a.to(a.device), start.b.to(a.device), start.target)

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        """The model is then the run's reference."""
        self._is_reference = True
        try:
            yield
        finally:
            self._is_reference = False


def adapter_parameters(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, parameter) for name, parameter in model.named_parameters() if factor_of(name))


def _new_factors(target: Target) -> tuple[torch.Tensor, torch.Tensor]:
    """A is drawn as a linear layer's weight is."""
    shape_of_a, shape_of_b = target.factor_shapes
    bound = 1 / math.sqrt(target.shape.inputs)
    return torch.empty(shape_of_a).uniform_(-bound, bound), torch.zeros(shape_of_b)


def _hold(model: Any, path: str, values: torch.Tensor) -> Any:
    holder = model
    for name in path.split("."):
        if not hasattr(holder, name):
            holder.add_module(name, torch.nn.Module())
        holder = getattr(holder, name)
    holder.weight = torch.nn.Parameter(values.to(torch.float32, copy=True))
    return holder
