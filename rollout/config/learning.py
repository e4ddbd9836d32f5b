"""What is learnt from a batch, and by which trainer."""

from dataclasses import dataclass, field
from typing import Any

from rollout.errors import RolloutError, require_choice, require_integer, require_number
from rollout.weights.files import LOAD_FORMATS

BUILT_IN_TRAINER = "rollout.training.trainer.NativeTrainer"
RELEASED_TRAINER = "trainer_adapters.native.trainer.NativeTrainer"  # its path in config files of 0.1.0
DEFAULT_MICRO_BATCH_TOKENS = 2048
DEFAULT_LEARNING_RATE = 2e-5
IMPORTANCE_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


@dataclass
class AlgorithmConfig:
    name: str
    advantage: str
    ratio: str
    average: str
    clip_low: float
    clip_high: float
    updates_per_step: int
    epochs_per_step: int
    kl_coef: float
    importance_cap: float | None
    dynamic_sampling: bool
    max_sampling_rounds: int
    gamma: float
    gae_lambda: float
    value_clip: float | None
    critic_learning_rate: float | None
    loss: str = "clipped"
    options: dict[str, Any] = field(default_factory=dict)
    entropy_coef: float = 0.0
    keep_reference: bool = False
    teacher_coef: float = 0.0
    importance: str = "token_truncate"
    importance_floor: float = 0.0
    dynamic_sampling_reward: str | None = None
    overlong_buffer: int = 0
    overlong_penalty: float = 1.0
    mask_truncated: bool = False

    def __post_init__(self) -> None:
        require_choice("algorithm.ratio", self.ratio, ["token", "sample"])
        require_choice("algorithm.average", self.average, ["tokens", "samples", "sums", "max_tokens"])
        require_choice("algorithm.importance", self.importance, IMPORTANCE_MODES)
        require_number("algorithm.entropy_coef", self.entropy_coef, -1e6, 1e6)
        require_integer("algorithm.overlong_buffer", self.overlong_buffer, 0)
        for name in ("clip_low", "gamma", "gae_lambda", "importance_floor"):
            require_number(f"algorithm.{name}", getattr(self, name), 0, 1)
        for name in ("clip_high", "kl_coef", "teacher_coef", "overlong_penalty"):
            require_number(f"algorithm.{name}", getattr(self, name), 0)
        for name in ("updates_per_step", "epochs_per_step", "max_sampling_rounds"):
            require_integer(f"algorithm.{name}", getattr(self, name), 1)
        for name, low in (("importance_cap", 1), ("value_clip", 0), ("critic_learning_rate", 0)):
            if getattr(self, name) is not None:
                require_number(f"algorithm.{name}", getattr(self, name), low)
        self._refuse_idle_settings()

    def _refuse_idle_settings(self) -> None:
        if self.importance_cap is None and (self.importance != "token_truncate" or self.importance_floor):
            raise RolloutError("algorithm.importance and importance_floor need algorithm.importance_cap.")
        if self.loss == "dppo" and self.importance_cap is not None:
            raise RolloutError(
                "DPPO's ratio is already against the rollout's probabilities. "
                "Set algorithm=dppo, or algorithm.importance_cap=null."
            )
        if self.dynamic_sampling_reward is not None and not self.dynamic_sampling:
            raise RolloutError("algorithm.dynamic_sampling_reward needs algorithm.dynamic_sampling=true.")
        if self.overlong_penalty != 1 and not self.overlong_buffer:
            raise RolloutError("algorithm.overlong_penalty needs algorithm.overlong_buffer, in tokens.")
        critic_settings = self.gamma, self.gae_lambda, self.value_clip, self.critic_learning_rate
        if not self.has_critic and critic_settings != (1, 1, None, None):
            raise RolloutError(
                "algorithm.gamma, gae_lambda, value_clip and critic_learning_rate need a critic. "
                "Set algorithm=ppo, or leave them out."
            )

    @property
    def is_supervised(self) -> bool:
        return self.loss == "cross_entropy"

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def has_reference(self) -> bool:
        return self.kl_coef > 0 or self.keep_reference

    @property
    def compares_samples(self) -> bool:
        """Whether it is known to learn only from the differences between a prompt's rewards."""
        return self.advantage in ("standardised", "centred", "leave_one_out")

    @property
    def has_own_loss(self) -> bool:
        return ":" in self.loss


@dataclass
class TeacherConfig:
    path: str | None = None
    load_format: str = "safetensors"

    def __post_init__(self) -> None:
        require_choice("teacher.load_format", self.load_format, LOAD_FORMATS)


@dataclass
class LoraConfig:
    rank: int
    alpha: float | None
    targets: list[str]

    def __post_init__(self) -> None:
        require_integer("lora.rank", self.rank, 0)
        if self.alpha is not None:
            require_number("lora.alpha", self.alpha, 1e-6)
        if self.rank == 0 and (self.alpha is not None or self.targets):
            raise RolloutError("lora.alpha and lora.targets need lora.rank, such as lora.rank=16.")


@dataclass
class TrainerConfig:
    class_path: str
    learning_rate: float | None
    weight_decay: float
    max_grad_norm: float
    micro_batch_tokens: int | None
    gradient_checkpointing: bool | None
    offload: bool | None
    memory_gib: float | None = None
    warmup_steps: int = 0
    lr_schedule: str | None = "constant"
    min_lr_ratio: float = 0.0
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    routing_replay: bool = False

    def __post_init__(self) -> None:
        require_integer("trainer.warmup_steps", self.warmup_steps, 0)
        require_choice(
            "trainer.lr_schedule", self.lr_schedule or "constant", ["constant", "linear", "cosine"]
        )
        require_number("trainer.min_lr_ratio", self.min_lr_ratio, 0, 1)
        if self.min_lr_ratio and not self.rate_falls:
            raise RolloutError("trainer.min_lr_ratio needs trainer.lr_schedule=linear or cosine.")
        if len(self.betas) != 2:
            raise RolloutError(f"trainer.betas must be two numbers, such as [0.9,0.99], not {self.betas}.")
        for beta in self.betas:
            require_number("Each of trainer.betas", beta, 0, 0.999999)
        require_number("trainer.eps", self.eps, 1e-30)
        require_number("trainer.learning_rate", self.peak_rate, 0)
        require_number("trainer.weight_decay", self.weight_decay, 0)
        require_number("trainer.max_grad_norm", self.max_grad_norm, 1e-12)
        if self.micro_batch_tokens is not None:
            require_integer("trainer.micro_batch_tokens", self.micro_batch_tokens, 1)
        if self.memory_gib is not None:
            require_number("trainer.memory_gib", self.memory_gib, 0.001)
        if self.class_path == RELEASED_TRAINER:
            self.class_path = BUILT_IN_TRAINER
        if self.class_path != BUILT_IN_TRAINER:  # only that one is known to choose them itself
            self.micro_batch_tokens = self.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS
            self.gradient_checkpointing = bool(self.gradient_checkpointing)
            self.offload = self.offload is not False

    @property
    def peak_rate(self) -> float:
        return DEFAULT_LEARNING_RATE if self.learning_rate is None else self.learning_rate

    @property
    def rate_falls(self) -> bool:
        return self.lr_schedule in ("linear", "cosine")
