"""Reads a model's parameters from its folder one at a time, so that no rank needs room for them all."""

from collections import defaultdict
from pathlib import Path

import torch

from rollout.errors import RolloutError
from rollout.models.registry import build_model, read_config
from rollout.ops import fp8
from rollout.weights.files import weight_files
from rollout.weights.layout import Layout, Source
from rollout.weights.stored import StoredWeights
from rollout.weights.update import Coverage, untied

VALUE_HEAD = ("score.weight", "score.bias")  # as transformers' classifiers name theirs


class SourceWeights:
    """It takes the same files as the engine. Experts come out fused, and quantised values dequantised."""

    def __init__(self, folder: Path, quantization: str | None, as_critic: bool = False) -> None:
        config = read_config(folder, as_critic)
        self._layout = Layout.of(build_model(config, quantization=quantization).parameters, torch.float32)
        self._stored = StoredWeights(weight_files(folder), config)
        self._parts: defaultdict[str, dict[str, Source]] = defaultdict(dict)
        self._scales: dict[tuple[str, int], str] = {}
        coverage = Coverage(self._layout)
        for name, tensor in self._stored.outline.items():
            if (as_critic and name in VALUE_HEAD) or not (source := coverage.add_whole(name, tensor)):
                continue
            if source.is_scales:
                self._scales[source.name, source.first_row] = name
            else:
                self._parts[self._layout.held_name(source.name)][name] = source
        coverage.require_all()

    def value_head(self) -> tuple[torch.Tensor, float] | None:
        """A classifier's weights and bias. None for a language model."""
        tensors = dict(self._stored.read(name for name in VALUE_HEAD if name in self._stored.outline))
        weight, bias = map(tensors.get, VALUE_HEAD)
        if weight is None:
            return None
        return weight.flatten().to(torch.float32, copy=True), 0.0 if bias is None else bias.item()

    def read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """A parameter, or a buffer that checkpoints hold."""
        if not (parts := self._parts[self._layout.held_name(name)]):
            raise RolloutError(f"The weights lack {name}.")
        tensor = torch.empty(self._layout.given_shape(name), dtype=dtype)
        rows = tensor.view(-1, tensor.shape[-1])
        scale_names = {
            part: self._scales.get((source.name, source.first_row)) for part, source in parts.items()
        }
        scales = dict(self._stored.read(filter(None, scale_names.values())))
        part_at: dict[int, str] = {}
        for part, values in self._stored.read(parts):
            if scale_name := scale_names[part]:
                values = fp8.dequantise(values, fp8.scales_by_row(scales[scale_name], values.shape[-2]))
            values, first = values.reshape(-1, rows.shape[1]), parts[part].first_row
            twin = part_at.setdefault(first, part)
            if twin != part and not torch.equal(rows[first : first + len(values)], values.to(dtype)):
                raise untied(part, twin)
            rows[first : first + len(values)] = values
        return tensor.view(()) if name in self._layout.scalars else tensor
