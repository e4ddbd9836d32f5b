"""The model, the engine and its sampling, and the commands that need no more."""

from collections.abc import Callable
from dataclasses import asdict, field, replace
from typing import Annotated, Any, Self

from pydantic import Field
from pydantic.dataclasses import dataclass

from rollout.config.data import PromptFileConfig
from rollout.config.learning import AdapterConfig, LoraConfig
from rollout.config.section import PositiveInt, Section, one_of
from rollout.engine.sizing import KV_DTYPES, choose_dtype
from rollout.engine.speculation import read_speculation
from rollout.engine.text import TextCodec
from rollout.errors import RolloutError, prefixed_errors, require_integer
from rollout.models.registry import IMPLEMENTATIONS, QUANTIZATIONS, read_config
from rollout.ops.selection import BACKENDS, PAGE_SIZES
from rollout.types import SamplingParams
from rollout.weights.adapter_base import choose_model
from rollout.weights.files import LOAD_FORMATS, find_model, find_tokenizer, pin


@dataclass
class ModelConfig(Section):
    prefix = "model."
    # A folder, or the hub's NAME or NAME@REVISION. An adapter stands for its base, with itself as lora.path.
    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    dtype: str = "auto"  # bfloat16 on a GPU and float32 on a CPU; or name one of those, or float16
    load_format: Annotated[str, one_of(*LOAD_FORMATS)] = "safetensors"  # dummy: random, from config.json
    # Settings of the image processor, such as {max_pixels: 1000000} or {do_image_splitting: false}.
    image_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_dtype(self.prefix, self.dtype)


@dataclass
class EngineConfig(Section):
    """The Engine keywords of the same names, whose other limits it checks against the model."""

    prefix = "engine."
    max_model_len: int | None = None  # null: the longest prompt plus sampling.max_tokens
    kv_cache_tokens: int | None = None
    page_size: Annotated[int, one_of(*PAGE_SIZES)] = 16
    # null: 0.8, 512 and 8,192, but training chooses these three from the memory that is free.
    gpu_memory_utilization: float | None = None
    max_batch_size: int | None = None
    prefill_chunk_tokens: int | None = None
    group_attention: bool = True
    backend: Annotated[str, one_of(*BACKENDS)] = "auto"  # FlashInfer on a GPU; triton needs no CUDA toolkit
    poison_on_wake: bool = False
    quantization: Annotated[str | None, one_of(*QUANTIZATIONS)] = None  # or fp8, or int4
    kv_cache_dtype: Annotated[str, one_of(*KV_DTYPES)] = "auto"  # or fp8
    speculation: Any = "auto"  # or off, or a fixed number of draft tokens
    # auto is native where it can be; transformers is the general path over that library's modules.
    implementation: Annotated[str, one_of(*IMPLEMENTATIONS)] = "auto"
    images: bool | None = None  # null: the vision tower is loaded, unless the job can meet no image

    def __post_init__(self) -> None:
        self.speculation = read_speculation(self.speculation, "engine.speculation") or "off"

    def keywords(self) -> dict[str, Any]:
        """Those that are null are left to the engine."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass
class SamplingConfig(Section):
    """The SamplingParams fields of the same names, with its limits."""

    prefix = "sampling."
    n: int = 1
    max_tokens: int | None = 256
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        with prefixed_errors("sampling: "):
            self.params()

    def params(self, **changes: Any) -> SamplingParams:
        given = {key: value for key, value in vars(self).items() if value is not None}
        return SamplingParams(**given | changes)


@dataclass
class GenerationConfig(Section):
    """What every command that runs an engine has."""

    device: str = "auto"  # or cpu, or cuda
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: AdapterConfig = field(default_factory=AdapterConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    exact: bool = False  # log-probs do not depend on the batch, and equal the built-in trainer's bit for bit

    @property
    def model_label(self) -> str:
        return self.model.path if self.lora.path is None else f"{self.model.path} with {self.lora.path}"

    def engine_keywords(self, **changes: Any) -> dict[str, Any]:
        model: dict[str, Any] = {"dtype": self.model.dtype, "load_format": self.model.load_format}
        if self.model.image_options:
            model["image_options"] = self.model.image_options
        if self.lora.path is not None:
            model |= {"adapter": self.lora.path, "tokenizer": self.lora.path}
        return {"device": self.device, "exact": self.exact, **model, **self.engine.keywords(), **changes}

    def text_codec(self, most_tokens: int | None = None) -> TextCodec:
        """The same as an engine with these settings has."""
        folder, adapter = find_model(self.model.path, weights=False), find_tokenizer(self.lora.path)
        return TextCodec(folder, read_config(folder), most_tokens, adapter, self.model.image_options)

    def with_base_and_adapter(self, pin: Callable[..., str] = pin) -> Self:
        """With model.path a base and lora.path its adapter, under names that hold in any process."""
        choice = choose_model(self.model.path, self.lora.path, self.engine.quantization, pin)
        return replace(
            self,
            model=replace(self.model, path=choice.base),
            lora=replace(self.lora, path=choice.adapter),
            engine=replace(self.engine, quantization=choice.quantization),
        )


@dataclass
class StandaloneConfig(GenerationConfig):
    """What the commands without a trainer have."""

    workers: int = 1  # one runs in the command's own process, and more over Ray
    tensor_parallel: int = 1  # how many workers share one copy of the model

    def __post_init__(self) -> None:
        require_whole_replicas(self.workers, self.tensor_parallel)


@dataclass
class GenerateConfig(StandaloneConfig):
    seed: int | None = None  # null: different samples on each run
    data: PromptFileConfig = field(default_factory=PromptFileConfig)
    output: str | None = None  # the JSONL file for data.path's samples; name an unfinished one to continue it


@dataclass
class ServeConfig(StandaloneConfig):
    # The defaults of requests. A null max_tokens is 16 for a completion, and the context's rest for a chat.
    sampling: SamplingConfig = field(default_factory=lambda: SamplingConfig(max_tokens=None))
    host: str = "127.0.0.1"  # any address that is not loopback needs api_key
    port: Annotated[int, Field(ge=0, le=65_535)] = 8000  # 0 takes a free one
    api_key: str | None = None  # configs/serve.yaml takes it from ROLLOUT_API_KEY
    model_name: str | None = None  # what requests call the model; null: model.path
    max_body_mib: Annotated[float, Field(ge=0.001, le=1024)] = 8
    max_queued_samples: PositiveInt = 4096  # running or waiting; more get a 429
    max_logprobs: PositiveInt = 500_000  # in one answer, counting those of echoed prompts and of alternatives
    # A client that sends or reads nothing for this long is dropped.
    client_timeout_seconds: Annotated[float, Field(ge=0.001)] = 30
    max_connections: PositiveInt = 8192  # past it, the longest idle one is dropped; if none is idle, a 503


@dataclass
class BenchConfig(GenerationConfig):
    # Its path may also be a folder name in configs/shapes.
    model: ModelConfig = field(default_factory=lambda: ModelConfig(path="qwen3-1.7b", load_format="dummy"))
    lora: LoraConfig = field(default_factory=LoraConfig)  # the engine runs it, and the trainer trains it
    # There are also recorded and long-response.
    workloads: list[str] = field(default_factory=lambda: ["math", "long-prompt", "tail"])
    recording: str | None = None  # a JSONL file to replay as the recorded workload, in place of ours
    prompt_scale: Annotated[float, Field(ge=0, le=1000)] = 1  # multiplies each workload's number of prompts
    repeats: PositiveInt = 1  # of each generation; the median is reported
    # docs/performance.md says what each one times. There are also update, and partial, which takes minutes.
    measure: list[str] = field(
        default_factory=lambda: [
            "generate",
            "filters",
            "sleep",
            "no-group-attention",
            "transformers",
            "step",
            "busy",
        ]
    )
    # update is timed with each of these as trainer.memory_gib.
    update_memory_gib: list[float | None] = field(default_factory=lambda: [None])
    peak_bytes_per_second: Annotated[float, Field(ge=1)] = 3.0e12  # an H100's, for the floor
    peak_flops: Annotated[float, Field(ge=1)] = 798.0e12  # likewise
    output: str = "bench.json"

    def __post_init__(self) -> None:
        if not self.workloads:
            raise RolloutError("workloads is empty. Name at least one.")


def require_dtype(prefix: str, dtype: str) -> None:
    with prefixed_errors(prefix):
        choose_dtype(dtype, "cpu")


def require_whole_replicas(workers: int, tensor_parallel: int) -> None:
    require_integer("workers", workers, 1)
    require_integer("tensor_parallel", tensor_parallel, 1)
    if workers % tensor_parallel:
        raise RolloutError(
            f"workers={workers} counts GPUs, and must be a multiple of tensor_parallel={tensor_parallel}."
        )
