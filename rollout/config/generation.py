"""The model, the engine and its sampling, and the commands that need no more."""

from dataclasses import asdict, dataclass, field
from typing import Any

from rollout.config.data import PromptFileConfig
from rollout.engine.sizing import KV_DTYPES, choose_dtype
from rollout.engine.speculation import read_speculation
from rollout.errors import RolloutError, require_choice, require_integer, require_number
from rollout.models.registry import IMPLEMENTATIONS, QUANTIZATIONS
from rollout.ops.selection import BACKENDS, PAGE_SIZES
from rollout.types import SamplingParams
from rollout.weights.files import LOAD_FORMATS


@dataclass
class ModelConfig:
    path: str
    dtype: str
    load_format: str

    def __post_init__(self) -> None:
        choose_dtype(self.dtype, "cpu")
        require_choice("model.load_format", self.load_format, LOAD_FORMATS)


@dataclass
class EngineConfig:
    max_model_len: int | None
    gpu_memory_utilization: float
    kv_cache_tokens: int | None
    page_size: int
    max_batch_size: int
    prefill_chunk_tokens: int
    group_attention: bool
    backend: str
    poison_on_wake: bool
    quantization: str | None
    kv_cache_dtype: str
    speculation: Any = "auto"
    implementation: str = "auto"

    def __post_init__(self) -> None:
        self.speculation = read_speculation(self.speculation, "engine.speculation") or "off"
        require_choice("engine.implementation", self.implementation, IMPLEMENTATIONS)
        require_choice("engine.backend", self.backend, BACKENDS)
        require_choice("engine.page_size", self.page_size, PAGE_SIZES)
        require_choice("engine.quantization", self.quantization, QUANTIZATIONS)
        require_choice("engine.kv_cache_dtype", self.kv_cache_dtype, KV_DTYPES)


@dataclass
class SamplingConfig:
    n: int
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    stop: list[str]

    def __post_init__(self) -> None:
        try:
            self.params()
        except RolloutError as error:
            raise RolloutError(f"sampling: {error}") from None

    def params(self, **changes: Any) -> SamplingParams:
        given = {key: value for key, value in asdict(self).items() if value is not None}
        return SamplingParams(**given | changes)


@dataclass
class GenerationConfig:
    """What every command that runs an engine has."""

    device: str
    model: ModelConfig
    engine: EngineConfig
    sampling: SamplingConfig
    exact: bool = field(default=False, kw_only=True)

    def engine_keywords(self, **changes: Any) -> dict[str, Any]:
        model = {"dtype": self.model.dtype, "load_format": self.model.load_format}
        return {"device": self.device, "exact": self.exact, **model, **asdict(self.engine), **changes}


def require_whole_replicas(workers: int, tensor_parallel: int) -> None:
    require_integer("workers", workers, 1)
    require_integer("tensor_parallel", tensor_parallel, 1)
    if workers % tensor_parallel:
        raise RolloutError(
            f"workers={workers} counts GPUs, and must be a multiple of tensor_parallel={tensor_parallel}."
        )


@dataclass(kw_only=True)
class StandaloneConfig(GenerationConfig):
    """What the commands without a trainer have. One worker runs in their own process, and more over Ray."""

    workers: int = 1
    tensor_parallel: int = 1

    def __post_init__(self) -> None:
        require_whole_replicas(self.workers, self.tensor_parallel)


@dataclass
class GenerateConfig(StandaloneConfig):
    seed: int | None
    data: PromptFileConfig = field(default_factory=PromptFileConfig)
    output: str | None = None


@dataclass
class ServeConfig(StandaloneConfig):
    host: str
    port: int
    api_key: str | None
    model_name: str | None
    max_body_mib: float
    max_queued_samples: int
    max_logprobs: int = 500_000
    client_timeout_seconds: float = 30.0
    max_connections: int = 8192

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("port", self.port, 0, 65_535)
        require_number("max_body_mib", self.max_body_mib, 0.001, 1024)
        require_integer("max_queued_samples", self.max_queued_samples, 1)
        require_integer("max_logprobs", self.max_logprobs, 1)
        require_integer("max_connections", self.max_connections, 1)
        require_number("client_timeout_seconds", self.client_timeout_seconds, 0.001)


@dataclass
class BenchConfig(GenerationConfig):
    workloads: list[str]
    prompt_scale: float
    repeats: int
    measure: list[str]
    peak_bytes_per_second: float
    peak_flops: float
    output: str
    update_memory_gib: list[float | None] = field(default_factory=lambda: [None])
    recording: str | None = None

    def __post_init__(self) -> None:
        require_integer("The number of workloads", len(self.workloads), 1)
        require_number("prompt_scale", self.prompt_scale, 0, 1000)
        require_integer("repeats", self.repeats, 1)
        require_number("peak_bytes_per_second", self.peak_bytes_per_second, 1)
        require_number("peak_flops", self.peak_flops, 1)
