"""`rollout export`: writes a plain model, with any adapter merged in, one tensor at a time on the CPU."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from rollout.errors import RolloutError, require_choice
from rollout.models.adapter import AdapterSpec, Target
from rollout.models.general.transformers_internals import empty_model, stored_buffers
from rollout.models.registry import build_model, read_config
from rollout.ops.quantization import round_trip
from rollout.policy.saves import flush_to_disk
from rollout.training.source_model import SourceModel
from rollout.training.source_weights import SourceWeights
from rollout.training.tensor_files import NamedTensors, write_files
from rollout.weights.adapter_base import DTYPE, ModelChoice, choose_model
from rollout.weights.adapter_layout import factor_of
from rollout.weights.adapters import read_adapter, read_metadata
from rollout.weights.file_names import SINGLE_FILE
from rollout.weights.files import find_adapter, find_model

logger = logging.getLogger(__name__)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def export(
    checkpoint: str,
    folder: Path,
    dtype_name: str = "float32",
    base: str | None = None,
    quantized: bool = True,
) -> None:
    """`base` replaces the one that an adapter names. Unless `quantized`, its values are taken as stored."""
    require_choice("dtype", dtype_name, DTYPES)
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise RolloutError(f"{folder} already exists. Choose a new folder.")
    choice = choose_model(checkpoint) if base is None else choose_model(base, checkpoint)
    weights = _MergedWeights(choice, choice.quantization if quantized else None)
    model, dtype = empty_model(weights.config, torch.float32), DTYPES[dtype_name]
    source = SourceModel(weights.folder, model, find_adapter(choice.adapter) if choice.adapter else None)
    shapes = {name: each.shape for name, each in (*model.named_parameters(), *stored_buffers(model).items())}
    dtypes = dict.fromkeys(shapes, dtype) | {name: each.dtype for name, each in stored_buffers(model).items()}

    def as_saved(tensors: NamedTensors) -> NamedTensors:
        for name, tensor in tensors:
            yield from source.names.split(name, tensor.to(dtypes[name]))
        yield from source.unused_tensors()

    if dtype != torch.float32:
        logger.warning("Rounding to %s loses small changes, such as most of a young adapter's.", dtype_name)
    blanks = ((name, torch.empty(shape, device="meta")) for name, shape in shapes.items())
    outline = {name: tensor.to("meta") for name, tensor in as_saved(blanks)}
    with _appearing_whole(folder) as staging:
        write_files(staging / SINGLE_FILE, as_saved((name, weights.read(name)) for name in shapes), outline)
        source.write_config(staging, dtype_name)
        source.copy_files(staging)


class _MergedWeights:
    def __init__(self, choice: ModelChoice, quantization: str | None) -> None:
        self.folder = find_model(choice.base, weights=True)
        self.config = read_config(self.folder)
        self._base = SourceWeights(self.folder, None)
        parameters = build_model(self.config, quantization=quantization).parameters
        if vars(self.config).pop("quantization_config", None):  # the files hold the rounded values already
            quantization = None
        self._quantization, self._dtype = quantization, torch.float32
        self._quantised = {name for each in parameters.weights if each.scales for name in each.parts}
        self._transposed = {name for each in parameters.weights if each.is_transposed for name in each.parts}
        self._spec, self._factors = AdapterSpec({}), {}
        if choice.adapter is None:
            return
        stored = read_adapter(choice.adapter, parameters.adaptable)
        if stored.spec.adapts_vision:
            raise RolloutError("The export would lack that part. Merge it with peft's merge_and_unload.")
        choice.require_adapters_base("safetensors")
        self._spec = stored.spec
        self._factors = {factor_of(name): tensor for name, tensor in stored.tensors.items()}
        self._dtype = DTYPES.get(read_metadata(find_adapter(choice.adapter)).get(DTYPE, ""), torch.float32)

    def read(self, name: str) -> torch.Tensor:
        """In float32."""
        if self._quantization and name in self._quantised:  # as the trainer and the engine computed
            values = round_trip(self._base.read(name, self._dtype), self._quantization).float()
        else:
            values = self._base.read(name, torch.float32)
        if (adapted := name.removesuffix(".weight")) in self._spec.targets:
            layer = self._spec.layer_name(adapted)
            factors = self._factors[layer, "A"], self._factors[layer, "B"]
            _add_product(
                values.mT if name in self._transposed else values, *factors, self._spec.targets[adapted]
            )
        return values


def _add_product(matrix: torch.Tensor, a: torch.Tensor, b: torch.Tensor, target: Target) -> None:
    add = matrix.baddbmm_ if target.shape.experts else matrix.addmm_
    add(target.unstack_b(b).float(), target.unstack_a(a).float(), alpha=target.scale)


@contextmanager
def _appearing_whole(folder: Path) -> Iterator[Path]:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder.parent) as temporary:
            (staging := Path(temporary, "model")).mkdir()  # with the usual permissions
            yield staging
            for path in staging.rglob("*"):
                flush_to_disk(path)
            staging.rename(folder)  # which fails if anything has been put there meanwhile
    except OSError as error:
        raise RolloutError(f"Cannot write {folder}: {error.strerror}.") from error
