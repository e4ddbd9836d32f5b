"""Reads a checkpoint for a running engine, and finds every fault in it before a weight is touched."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from rollout.engine.text import TextCodec, eos_ids_of
from rollout.errors import RolloutError, list_some, prefixed_errors
from rollout.models.decoder import Decoder
from rollout.models.description import layer_types_of
from rollout.models.parameters import Parameters
from rollout.models.registry import ARCHITECTURES, build_model, native_obstacle, read_config
from rollout.models.rotary import Rotation, rotation_of
from rollout.models.sharding import TensorRanks
from rollout.weights.adapter_base import choose_model
from rollout.weights.adapters import differing_targets, read_adapter
from rollout.weights.files import find_adapter, find_model, has_own_weights, is_adapter, weight_files
from rollout.weights.layout import Layout
from rollout.weights.stored import StoredWeights, stored_tower
from rollout.weights.update import Coverage
from rollout.workers.standalone import AnyEngine

VALUES_PER_CHECK = 2**24  # bounds the temporaries
# The tensors show these, and an update may be quantised or not.
SHOWN_BY_TENSORS = {"head_dim", "quantization_config"}
WITHOUT_EFFECT = {
    "_name_or_path",
    "architectures",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "pad_token_id",
    "transformers_version",
    "use_cache",
}
REMEDY = "An update brings only weights, so start a new server for this model."


def read_checkpoint(path: Path, engine: AnyEngine) -> list[tuple[str, torch.Tensor]]:
    served_config, codec = engine.model_config, engine.codec
    try:
        if engine.layout.adapter or is_adapter(path):
            return _read_adapter(path, engine)
        folder = find_model(path, weights=True)
        config = read_config(folder)
        _require_same_computation(config, served_config)
        _require_same_tokens(folder, config, codec)
        tensors = list(StoredWeights(weight_files(folder), config).read())
        tensors += stored_tower(weight_files(folder)) if engine.layout.tower else ()
    except RolloutError:
        raise
    except Exception as error:  # the files may hold anything, and their readers' errors have no common base
        raise RolloutError(f"Cannot read the checkpoint in {path}: {error}") from error
    _require_sound(tensors, engine.layout)
    return tensors


def _read_adapter(path: Path, engine: AnyEngine) -> list[tuple[str, torch.Tensor]]:
    if not engine.layout.adapter:
        raise RolloutError(
            f"{path} has an adapter, and this server was started without one. Start it with one as "
            "model.path, or merge this one with `rollout export`."
        )
    with prefixed_errors("This server runs an adapter, and so an update must be one too. "):
        folder, served = find_adapter(path), engine.layout.adapter.spec
    stored = read_adapter(folder, build_model(engine.model_config).parameters.adaptable)
    if other := differing_targets(served, stored.spec):
        raise RolloutError(f"The adapter's targets, rank or alpha differ in {list_some(other)}. {REMEDY}")
    if stored.spec.adapts_vision and engine.layout.tower:
        raise RolloutError(f"The adapter also changes the vision tower. {REMEDY}")
    choice = choose_model(engine.source.base, path)
    if is_adapter(path) and has_own_weights(str(path)) and choice.adapter != choice.base:
        raise RolloutError(f"{path} holds a base of its own beside its adapter. {REMEDY}")
    if choice.quantization not in (None, engine.source.quantization):
        raise RolloutError(f"The adapter was trained with quantization={choice.quantization}. {REMEDY}")
    choice.require_adapters_base(engine.load_format)
    _require_same_tokens(folder, engine.model_config, engine.codec)
    for name, tensor in stored.tensors.items():
        _require_finite(name, engine.layout.held_form(name, tensor)[1], engine.layout.dtype)
    return list(stored.tensors.items())


class _WatchedConfig:
    """Notes the settings that are read: all that can affect a result, whatever the architecture."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.names_read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.names_read.add(name)
        return getattr(self._config, name)


def _require_same_computation(config: Any, served: Any) -> None:
    if is_native := not native_obstacle(served):
        watched = _WatchedConfig(served)
        Decoder(watched, ARCHITECTURES[served.model_type], Parameters(TensorRanks()))
        names = watched.names_read - SHOWN_BY_TENSORS - {"rope_parameters"} | {"model_type"}
    else:  # transformers' modules may read any setting
        names = (config.to_dict().keys() | served.to_dict().keys()) - WITHOUT_EFFECT
    different = [name for name in sorted(names) if getattr(config, name, None) != getattr(served, name, None)]
    # By their effect, since equal rotations can be written in several ways.
    if is_native and config.model_type == served.model_type and _rotations(config) != _rotations(served):
        different.append("rope_parameters")
    if different:
        changes = (
            f"{name}={getattr(config, name, None)!r} for {getattr(served, name, None)!r}"
            for name in different
        )
        raise RolloutError(f"The checkpoint's config has {list_some(changes)}. {REMEDY}")


def _rotations(config: Any) -> set[Rotation]:
    return {rotation_of(config, kind) for kind in layer_types_of(config)}


def _require_same_tokens(folder: Path, config: Any, codec: TextCodec) -> None:
    if unknown := eos_ids_of(folder, config) - codec.eos_ids:
        raise RolloutError(
            f"The checkpoint's eos_token_id has {sorted(unknown)}, which the server lacks. {REMEDY}"
        )
    if codec.tokenizer is not None and (folder / "tokenizer.json").is_file():
        served = {token: piece for piece, token in codec.tokenizer.get_vocab().items()}
        vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
        if any(served.get(token, piece) != piece for piece, token in vocabulary.items()):
            raise RolloutError(f"The checkpoint's tokenizer gives ids to other tokens. {REMEDY}")


def _require_sound(tensors: list[tuple[str, torch.Tensor]], layout: Layout) -> None:
    coverage = Coverage(layout)
    sources = [(coverage.add_whole(name, tensor), tensor) for name, tensor in tensors]
    coverage.require_all()
    for source, tensor in sources:
        if source is None:
            continue
        _require_finite(source.name, tensor, torch.float32 if source.is_scales else layout.dtype)
    by_name = {source.name: tensor for source, tensor in sources if source}
    for alias, name in layout.tied.items():
        if (
            alias in by_name
            and name in by_name
            and not _same_bits(by_name[alias], by_name[name], layout.dtype)
        ):
            raise RolloutError(f"{alias} differs from {name}, but the model's config ties them. {REMEDY}")


def _require_finite(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
    """In `dtype`, in which a large value may overflow."""
    if not all(block.to(dtype).isfinite().all() for block in tensor.reshape(-1).split(VALUES_PER_CHECK)):
        raise RolloutError(
            f"{name} has values that are NaN or infinite in {dtype}. Use a checkpoint from "
            "before the training diverged."
        )


def _same_bits(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(first.to(dtype).view(torch.uint8), second.to(dtype).view(torch.uint8))
