"""Reads a model's parameters from its folder one at a time, so that no rank needs room for them all."""

from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import torch
from safetensors import safe_open

from rollout.models.registry import build_model, read_config
from rollout.ops import fp8
from rollout.weights.files import read_tensors, weight_files
from rollout.weights.layout import Layout, Source
from rollout.weights.update import Coverage

Place = tuple[Path, str]


class SourceWeights:
    """It takes the same files as the engine. Experts come out fused, and FP8 values times their scales."""

    def __init__(self, folder: Path, quantization: str | None) -> None:
        parameters = build_model(read_config(folder), quantization=quantization).parameters
        self._layout = layout = Layout(parameters.shards, parameters.tied, torch.float32)
        self._parts: defaultdict[str, list[tuple[Source, Place]]] = defaultdict(list)
        self._scales: dict[tuple[str, int], Place] = {}
        coverage = Coverage(layout)
        for path in weight_files(folder):
            for name, tensor in read_tensors([path]):
                if not (source := coverage.add_whole(name, tensor)):
                    continue
                if source.is_scales:
                    self._scales[source.name, source.first_row] = path, name
                else:
                    self._parts[layout.held_name(source.name)].append((source, (path, name)))
        coverage.require_all()

    def read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(self._layout.shard_of(name).shape, dtype=dtype)
        rows = tensor.view(-1, tensor.shape[-1])
        with ExitStack() as files:
            # Once for all experts, as a file's header can have thousands of entries.
            opened = cache(lambda path: files.enter_context(safe_open(path, "pt")))

            def stored(path: Path, stored_name: str) -> torch.Tensor:
                return opened(path).get_tensor(stored_name)

            for source, place in self._parts[name]:
                values = stored(*place)
                if scales := self._scales.get((source.name, source.first_row)):
                    values = fp8.dequantise(values, fp8.scales_by_row(stored(*scales), values.shape[-2]))
                values = values.reshape(-1, rows.shape[1])
                rows[source.first_row : source.first_row + len(values)] = values
        return tensor
