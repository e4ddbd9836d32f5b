"""Everything about an engine that is settled before any memory is taken."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from rollout.engine.cache_layout import CacheLayout
from rollout.engine.exactness import obstacles_to_exact_mode, refuse_inexact
from rollout.engine.image_input import ImageInput
from rollout.engine.runner import ModelRunner
from rollout.engine.scheduler.limits import pages_for
from rollout.engine.sizing import KV_DTYPES, choose_limits
from rollout.engine.speculation import choose_draft_tokens, read_speculation, step_cost_of
from rollout.engine.text import TextCodec
from rollout.errors import list_some, require_choice
from rollout.memory.device_memory import DeviceMemory
from rollout.models.adapter import AdapterSpec
from rollout.models.decoder import Decoder, recorded_experts_of
from rollout.models.general.check import require_same_as_plain
from rollout.models.general.model import GeneralModel
from rollout.models.registry import ARCHITECTURES, build_model, native_obstacle, read_config
from rollout.models.rotary import context_length, require_fixed_rotation
from rollout.models.sharding import TensorRanks
from rollout.models.vision.families import placeholder_ids_of
from rollout.models.vision.tower import WORKING_BYTES, Tower
from rollout.ops.backend import DecodeLimits
from rollout.ops.selection import choose_backend, create_backend
from rollout.ops.self_check import KernelCheck
from rollout.weights.adapters import read_adapter
from rollout.weights.files import find_model, find_tokenizer
from rollout.weights.layout import Layout

logger = logging.getLogger(__name__)


class EnginePlan:
    def __init__(
        self,
        model: str | os.PathLike[str],
        device: torch.device,
        dtype: torch.dtype,
        ranks: TensorRanks,
        *,
        page_size: int,
        backend: str,
        quantization: str | None,
        kv_cache_dtype: str,
        max_model_len: int | None,
        exact: bool = False,
        speculation: str | int = "auto",
        record_experts: bool = False,
        implementation: str = "auto",
        adapter: str | os.PathLike[str] | AdapterSpec | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        images: bool | None = None,
        image_options: Mapping[str, Any] | None = None,
        **limits: Any,
    ) -> None:
        require_choice("kv_cache_dtype", kv_cache_dtype, KV_DTYPES)
        speculation = read_speculation(speculation)
        folder = find_model(model, weights=False)
        self.config = config = read_config(folder)
        self.decoder = build_model(config, ranks, quantization, implementation)
        self._general = general = self.decoder if isinstance(self.decoder, GeneralModel) else None
        self.implementation = "transformers" if general else "native"
        parameters = self.decoder.parameters
        self.stored_adapter = None
        if isinstance(adapter, str | os.PathLike):
            self.stored_adapter = read_adapter(adapter, parameters.adaptable)
            adapter = self.stored_adapter.spec
        if adapter is not None:
            parameters.add_adapter(adapter)
        self.text = TextCodec(folder, config, adapter=find_tokenizer(tokenizer), image_options=image_options)
        self.images = ImageInput.choose(
            images, self.text, self.decoder, adapter, limits["prefill_chunk_tokens"]
        )
        self.tower = Tower(self.images.processor, config, dtype) if self.images.processor else None
        if self.tower:
            parameters.add_tower(self.tower.shapes)
        self.layout = Layout.of(parameters, dtype)
        length = context_length(config, max_model_len)
        require_fixed_rotation(config, length)
        self._cache = CacheLayout.of(self.decoder, dtype, page_size, kv_cache_dtype == "fp8", length)
        shape = self._cache.shape
        if exact:
            obstacles = {
                "FP8 weights": parameters.quantization == "fp8",
                "int4 weights": parameters.quantization == "int4",
                "an adapter": adapter is not None,
                "kv_cache_dtype=fp8": shape.in_fp8,
                "tensor parallel": ranks.count > 1,
                "the general path": general is not None,
                "backend=reference": backend == "reference",
            }
            refuse_inexact(obstacles_to_exact_mode(config, dtype, device) | obstacles)
        self._backend = choose_backend(backend, device, self._cache.shapes, self.decoder.needs(), exact)
        weights = (
            parameters.byte_count(dtype) + bool(self.tower) * WORKING_BYTES,
            parameters.quantization is not None,
        )
        self.limits = choose_limits(
            self.decoder.activation_sizes,
            self._cache,
            device,
            *weights,
            max_model_len=length,
            tensor_parallel=ranks.count,
            draft_tokens=choose_draft_tokens(speculation, self._backend),
            budgets_drafts=speculation == "auto",
            **limits,
        )
        if record_experts:
            self.limits = replace(self.limits, recorded_experts=recorded_experts_of(self.decoder))
        has_draft_budget = speculation == "auto" and self.limits.draft_tokens
        self.step_cost = step_cost_of(config, self.decoder, self._cache) if has_draft_budget else None
        if general:
            _announce(general, implementation, self._backend)

    def start_runner(self, memory: DeviceMemory, group_attention: bool) -> tuple[ModelRunner, KernelCheck]:
        config, limits, general = self.config, self.limits, self._general
        rows, length, vocab_limit = limits.max_batch_size, limits.max_model_len, self.text.vocab_limit
        shapes = self._cache.shapes
        self.decoder.allocate(memory, length)
        if self.tower:
            self.tower.bind(self.decoder.parameters.targets, memory.device)
        with _announcing_slow_start(self._backend):
            pages_per_row = pages_for(length, limits.page_size)
            drafts = limits.draft_tokens, limits.verified_tokens
            decode_limits = DecodeLimits(rows, pages_per_row, group_attention, *drafts)
            kernels = create_backend(self._backend, shapes, memory, decode_limits)
            sizes = config.hidden_size, config.vocab_size, vocab_limit, rows, length, limits.draft_tokens
            check = KernelCheck(
                kernels.ops, kernels.attentions, memory.device, shapes, self.decoder.needs(), *sizes
            )
            if self._backend != "reference":
                check.require_passing()
            if self._backend == "exact":
                self._require_equal_bits(memory)
            if general:
                require_same_as_plain(general, kernels.ops, memory.device, length)
                memory.release_cached_blocks()
            runner = ModelRunner(
                self.decoder,
                kernels,
                memory,
                self._cache,
                limits,
                vocab_limit=vocab_limit,
                placeholder_ids=placeholder_ids_of(config),
                tower=self.tower,
            )
            runner.warm_up()
        return runner, check

    def _require_equal_bits(self, memory: DeviceMemory) -> None:
        from rollout.ops.exact_products import require_equal_bits  # a CPU install has no Triton

        assert isinstance(self.decoder, Decoder)
        tables = self.decoder.embedding, self.decoder.head
        weights = [each for each in self.decoder.parameters.weights if each not in tables]
        require_equal_bits([each.tensor for each in weights if len(each.shape) == 2], tables[1].tensor)
        memory.release_cached_blocks()


def _announce(model: GeneralModel, implementation: str, backend: str) -> None:
    kind = model.config.model_type
    message = f"{kind} runs on the general path: transformers' own modules, with the engine's attention."
    if implementation == "auto" and kind in ARCHITECTURES:
        message += f" The native path refuses it. {native_obstacle(model.config)}"
    if model.analysis.waits and backend != "reference":
        message += (
            " It runs without CUDA graphs, and so more slowly, as its forward pass waits for the device in "
            f"{list_some(model.analysis.waits)}."
        )
    logger.warning(message)


@contextmanager
def _announcing_slow_start(backend: str) -> Iterator[None]:
    message = (
        "Still starting. On first use FlashInfer and Triton compile and tune their kernels, "
        "which takes several minutes; they are cached for later runs."
    )
    timer = threading.Timer(30, logger.warning, [message])
    if backend != "reference":
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
