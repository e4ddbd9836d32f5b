"""Decides whether the built-in trainer's state stays on the GPU while the engine generates."""

import math
from dataclasses import replace

from rollout.config import PolicyConfig
from rollout.engine.cache_layout import CacheLayout
from rollout.engine.sizing import GPU_OVERHEAD_BYTES, choose_dtype
from rollout.models.registry import build_model, read_config
from rollout.models.sharding import TensorRanks
from rollout.weights.files import find_model

TRAINED_BYTES = 12  # a master weight and AdamW's two moments
LIBRARY_BYTES = 3 * 2**30  # what CUDA, cuBLAS and NCCL take in the trainer's process, and room to spare
PREFILL_BYTES = 48  # that an engine takes while it works, per token of a chunk and unit of hidden size
MOST_KV_GIVEN_UP = 0.2
FEWEST_SEQUENCES = 2


class Residency:
    def __init__(self, config: PolicyConfig) -> None:
        self._config = config
        self._model = model = read_config(find_model(config.model.path, weights=False))
        self._dtype = dtype = choose_dtype(config.model.dtype, "cuda")
        shapes = [shard.shape for shard in build_model(model).parameters.shards.values() if shard.shape]
        count = sum(map(math.prod, shapes))
        if config.lora.rank:
            adapters = sum(config.lora.rank * sum(shape) for shape in shapes if len(shape) == 2)
            network, reference = count * dtype.itemsize + adapters * TRAINED_BYTES, 0
        else:
            network = count * TRAINED_BYTES
            reference = count * dtype.itemsize if config.algorithm.has_reference else 0
        state = (network * (2 if config.algorithm.has_critic else 1) + reference) / config.workers
        buckets = 2 * config.sync.bucket_mib * 2**20
        prefill = PREFILL_BYTES * model.hidden_size * config.engine.prefill_chunk_tokens
        self.needed_bytes = state + buckets + prefill + LIBRARY_BYTES
        """What a started engine must leave free."""

    def make_room(self, card_bytes: int) -> PolicyConfig:
        """The config with a smaller engine, if that lets both stay and costs little of the KV in reach."""
        engine = self._config.engine
        allowed = card_bytes * engine.gpu_memory_utilization
        left = card_bytes - self.needed_bytes - GPU_OVERHEAD_BYTES
        if left >= allowed or engine.kv_cache_tokens is not None:
            return self._config
        model, ranks = self._model, TensorRanks(self._config.tensor_parallel)
        built = build_model(model, ranks, engine.quantization)
        length = engine.max_model_len or model.max_position_embeddings
        fixed = built.parameters.byte_count(self._dtype) + 2 * GPU_OVERHEAD_BYTES  # with the activations
        layout = CacheLayout.of(built, self._dtype, engine.page_size, engine.kv_cache_dtype == "fp8", length)
        sequence = layout.sequence_bytes(length) + (built.recurrent.bytes_per_state if built.recurrent else 0)
        in_reach = min(allowed - fixed, engine.max_batch_size * sequence)
        if left - fixed < max((1 - MOST_KV_GIVEN_UP) * in_reach, FEWEST_SEQUENCES * sequence):
            return self._config
        return replace(self._config, engine=replace(engine, gpu_memory_utilization=left / card_bytes))
