"""How an adapter's tensors, as peft names them, become the ones that an engine holds."""

import re
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F

from rollout.errors import RolloutError
from rollout.models.adapter import AdapterSpec
from rollout.models.parameters import DOWN, UP
from rollout.models.sharding import Shard
from rollout.weights.tensor_names import checkpoint_name

_FACTOR = re.compile(r"(.*)\.lora_([AB])(?:\.[^.]+)?\.weight")  # a live model's have the adapter's name too
INNER = ".base_layer"


def factor_of(given: str) -> tuple[str, str] | None:
    """The name of peft's layer, without wrappers, and "A" or "B". None for any other tensor."""
    if not (match := _FACTOR.fullmatch(given)):
        return None
    layer = checkpoint_name(f"{match[1]}.").removesuffix(".")
    return layer + INNER * match[1].endswith(INNER), match[2]


class AdapterLayout:
    """The engine holds each factor padded to a rank that its kernels take, and B with the scale in it."""

    def __init__(self, spec: AdapterSpec, shards: Mapping[str, Shard]) -> None:
        self.spec = spec
        self.shapes = {name + part: shards[name + part].shape for name in spec.targets for part in (DOWN, UP)}
        """By held name."""
        self._target_of = {spec.layer_name(name): name for name in spec.targets}

    def held_form(self, given: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
        """Any tensor that is not one of its factors stays as it is."""
        if not (factor := factor_of(given)) or factor[0] not in self._target_of:
            return given, tensor
        name, is_b = self._target_of[factor[0]], factor[1] == "B"
        target = self.spec.targets[name]
        if tuple(tensor.shape) != (needed := target.factor_shapes[is_b]):
            raise RolloutError(
                f"{given} has shape {tuple(tensor.shape)}, but the engine's adapter needs {needed}."
            )
        if not tensor.is_floating_point():
            raise RolloutError(f"{given} has dtype {tensor.dtype}. Send floating-point weights.")
        padding = self.shapes[name + UP][-1] - target.rank
        if is_b:
            scaled = target.unstack_b(tensor).float() * target.scale
            return name + UP, F.pad(scaled, (0, padding)) if padding else scaled
        down = target.unstack_a(tensor)
        return name + DOWN, F.pad(down, (0, 0, 0, padding)) if padding else down

    def zeros(self) -> Iterator[tuple[str, torch.Tensor]]:
        """An adapter without effect."""
        return ((name, torch.zeros(shape)) for name, shape in self.shapes.items())
