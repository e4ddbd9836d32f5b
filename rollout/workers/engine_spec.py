"""What each worker's engine is started from."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollout.engine.engine import Engine
from rollout.engine.image_input import ImageInput
from rollout.engine.sizing import DEFAULT_PREFILL_TOKENS
from rollout.engine.text import TextCodec
from rollout.errors import RolloutError, require_choice
from rollout.memory.shared import MemoryHandle
from rollout.models.decoder import recorded_experts_of
from rollout.models.registry import build_model, read_config
from rollout.models.sharding import TensorRanks
from rollout.weights import files
from rollout.weights.adapter_base import ModelChoice, choose_model
from rollout.weights.adapters import StoredAdapter, read_adapter


@dataclass(frozen=True)
class EngineSpec:
    source: ModelChoice
    keywords: dict[str, Any]
    description: dict[str, bytes]
    """The config and tokenizer files, from which an engine with dummy weights starts on any node."""
    adapter_description: dict[str, bytes]
    """Those that were saved with the adapter."""
    recorded_experts: tuple[int, int] | None = None
    shared_bases: Sequence[MemoryHandle] = ()
    """One for each rank, if the trainers hold the base."""

    @property
    def model(self) -> str:
        return self.source.base

    @property
    def load_format(self) -> str:
        return self.keywords.get("load_format", "safetensors")

    def for_replacement(self) -> "EngineSpec":
        """It is sent its weights before it generates, so it reads files only for what may be frozen."""
        if self.keywords["images"] or (self.keywords.get("adapter") and not self.shared_bases):
            return self
        return replace(self, keywords=self.keywords | {"load_format": "dummy"})


def read_model(
    model: str | os.PathLike[str], tensor_parallel: int, keywords: dict[str, Any]
) -> tuple[EngineSpec, Any, TextCodec, ImageInput, StoredAdapter | None]:
    """With the model's config, tokenizer and adapter. It refuses all that it can before Ray starts."""
    inspect.signature(Engine).bind(model, **keywords)
    if "tensor_parallel_group" in keywords:
        raise RolloutError("The workers form their own groups. Give tensor_parallel=N instead.")
    source = choose_model(model, keywords.get("adapter"), keywords.get("quantization"))
    folder = files.find_model(source.base, weights=False)
    with_text = files.find_tokenizer(keywords.get("tokenizer") or source.adapter)
    keywords = keywords | {"quantization": source.quantization}
    descriptions = files.read_description(folder), files.read_description(with_text) if with_text else {}
    spec = EngineSpec(source, keywords, *descriptions)
    require_choice("load_format", spec.load_format, files.LOAD_FORMATS)
    config = read_config(folder)
    implementation = keywords.get("implementation", "auto")
    built = build_model(config, TensorRanks(tensor_parallel), source.quantization, implementation)
    if keywords.get("record_experts"):
        spec = replace(spec, recorded_experts=recorded_experts_of(built))
    stored = None
    if source.adapter is not None:
        # The driver sends its values, so the folder need not be on every node, or outlast the start.
        stored = read_adapter(source.adapter, built.parameters.adaptable)
        spec = replace(spec, keywords=keywords | {"adapter": stored.spec})
    if spec.load_format != "dummy":
        files.weight_files(files.find_model(source.base, weights=True))
    source.require_adapters_base(spec.load_format)
    codec = TextCodec(folder, config, adapter=with_text, image_options=keywords.get("image_options"))
    chunk_tokens = keywords.get("prefill_chunk_tokens", DEFAULT_PREFILL_TOKENS)
    images = ImageInput.choose(
        keywords.get("images"), codec, built, spec.keywords.get("adapter"), chunk_tokens
    )
    spec = replace(spec, keywords=spec.keywords | {"images": images.processor is not None})
    return spec, config, codec, images, stored
