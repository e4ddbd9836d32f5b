"""What is learnt from a batch, and by which trainer."""

from dataclasses import field
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass

from rollout.config.section import Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt, Section, one_of
from rollout.errors import RolloutError
from rollout.weights.files import LOAD_FORMATS

BUILT_IN_TRAINER = "rollout.training.trainer.NativeTrainer"
RELEASED_TRAINER = "trainer_adapters.native.trainer.NativeTrainer"  # its path in config files of 0.1.0
DEFAULT_MICRO_BATCH_TOKENS = 2048
DEFAULT_LEARNING_RATE = 2e-5
LORA_RATE_FACTOR = 10  # an adapter learns best at about ten times the rate of all weights
IMPORTANCE_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
OTHER_MODELS = ("teacher", "reference", "critic")  # the sections whose path a trainer loads
KL_ESTIMATORS = ("k1", "k2", "k3", "abs", "k1+", "k3+", "abs+")


@dataclass
class AlgorithmConfig(Section):
    """The defaults are GRPO's. Each file of configs/algorithm has another algorithm's differences."""

    prefix = "algorithm."
    name: str = "grpo"
    # Within a prompt's samples: standardised, centred or leave_one_out. Or gae, which trains a critic;
    # none, to learn from a teacher alone; or FILE.py:FUNCTION.
    advantage: str = "standardised"
    loss: str = "clipped"  # or cispo, sapo, dppo, cross_entropy, or FILE.py:FUNCTION
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments of the loss and the advantage
    ratio: Annotated[str, one_of("token", "sample")] = "token"  # sample: its tokens' geometric mean
    # Of the loss, over all tokens. samples: each weighs the same; sums: of each sample's sum;
    # max_tokens: as if each were that long.
    average: Annotated[str, one_of("tokens", "samples", "sums", "max_tokens")] = "tokens"
    clip_low: Fraction = 0.2  # the probability ratio is clipped to [1 - clip_low, 1 + clip_high]
    clip_high: NonNegativeFloat = 0.2
    # Where the advantage is negative, a ratio above this has no gradient. For the clipped loss.
    dual_clip: Annotated[float, Field(ge=1)] | None = None
    # Parts of a rollout, each with an optimizer step. The clip acts from the second on.
    updates_per_step: PositiveInt = 1
    epochs_per_step: PositiveInt = 1  # passes over those parts
    entropy_coef: Annotated[float, Field(ge=-1e6, le=1e6)] = 0  # of a bonus for each token's entropy
    kl_coef: NonNegativeFloat = 0  # above 0, there is a reference: see reference.path
    kl_in: Annotated[str, one_of("loss", "reward")] = "loss"  # reward: taken off it, before the advantages
    kl_estimator: Annotated[str, one_of(*KL_ESTIMATORS)] = "k3"  # with a +, it has the gradient of k2
    keep_reference: bool = False  # give your own loss the reference's log-probs, although kl_coef is 0
    teacher_coef: NonNegativeFloat = 0  # of the teacher's log-prob minus the policy's, in each advantage
    # With sampling.top_k, top_p or min_p, the gradient is that of the filtered distribution.
    correct_filters: bool = True

    # Each token is weighted by the trainer-to-rollout probability ratio.
    importance: Annotated[str, one_of(*IMPORTANCE_MODES)] = "token_truncate"
    # A larger ratio is truncated or masked. null turns the correction off.
    importance_cap: Annotated[float, Field(ge=1)] | None = 2
    importance_floor: Fraction = 0  # likewise, a smaller one

    dynamic_sampling: bool = False  # replace prompts whose samples all got the same reward
    dynamic_sampling_reward: str | None = None  # NAME, or NAME/KEY of a dict that it returns; null: the total
    max_sampling_rounds: PositiveInt = 4  # of prompts_per_step each, with dynamic sampling
    overlong_buffer: NonNegativeInt = 0  # over the last so many of sampling.max_tokens, a penalty grows
    overlong_penalty: NonNegativeFloat = 1  # from 0 to this
    mask_truncated: bool = False  # cut-off samples count in their group's advantages, but not in the loss

    # With a critic only.
    gamma: Fraction = 1
    gae_lambda: Fraction = 1
    value_clip: NonNegativeFloat | None = None  # how far a value may move from its old one; null is no clip
    critic_learning_rate: NonNegativeFloat | None = None  # null: 5 times trainer.learning_rate
    critic_warmup_steps: NonNegativeInt = 0  # in so many first steps, only the critic learns

    def __post_init__(self) -> None:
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
        if self.dual_clip is not None and self.loss != "clipped" and not self.has_own_loss:
            raise RolloutError(
                f"algorithm.dual_clip is for the clipped loss, and {self.loss} would ignore it."
            )
        self._check_kl()
        if self.critic_warmup_steps and not self.has_critic:
            raise RolloutError(
                "algorithm.critic_warmup_steps needs a critic. Set algorithm=ppo, or leave it out."
            )
        critic_settings = self.gamma, self.gae_lambda, self.value_clip, self.critic_learning_rate
        if not self.has_critic and critic_settings != (1, 1, None, None):
            raise RolloutError(
                "algorithm.gamma, gae_lambda, value_clip and critic_learning_rate need a critic. "
                "Set algorithm=ppo, or leave them out."
            )

    def _check_kl(self) -> None:
        if self.kl_estimator != "k3" and not self.has_reference:
            raise RolloutError("algorithm.kl_estimator needs algorithm.kl_coef above 0.")
        if self.kl_in != "reward":
            return
        if not self.kl_coef:
            raise RolloutError("algorithm.kl_in=reward needs algorithm.kl_coef above 0.")
        if self.advantage == "none":
            raise RolloutError("algorithm.advantage=none ignores rewards. Set algorithm.kl_in=loss.")
        if self.kl_estimator.endswith("+"):
            raise RolloutError(
                f"The + of algorithm.kl_estimator={self.kl_estimator} changes only a gradient, and a reward "
                "has none. Leave the + out, or set algorithm.kl_in=loss."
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
    def has_kl_in_loss(self) -> bool:
        return self.kl_coef > 0 and self.kl_in == "loss"

    @property
    def has_other_terms(self) -> bool:
        """Whether even a built-in loss learns from a sample whose advantage is zero."""
        return bool(self.has_kl_in_loss or self.entropy_coef or self.teacher_coef)

    @property
    def compares_samples(self) -> bool:
        """Whether it is known to learn only from the differences between a prompt's rewards."""
        return self.advantage in ("standardised", "centred", "leave_one_out")

    @property
    def has_own_loss(self) -> bool:
        return ":" in self.loss


@dataclass
class TeacherConfig(Section):
    prefix = "teacher."
    path: str | None = None  # a model with the same tokenizer, for distillation or your own loss
    load_format: Annotated[str, one_of(*LOAD_FORMATS)] = "safetensors"


@dataclass
class ReferenceConfig(Section):
    prefix = "reference."
    path: str | None = None  # a model with the same tokenizer; null: the starting model


@dataclass
class CriticConfig(Section):
    prefix = "critic."
    # A language model or a reward model with the same tokenizer, to start from. null: the starting model.
    path: str | None = None


@dataclass
class AdapterConfig(Section):
    prefix = "lora."
    # A peft adapter for model.path, to run or to start from. It brings its own rank, alpha and targets.
    path: str | None = None


@dataclass
class LoraConfig(AdapterConfig):
    rank: NonNegativeInt = 0  # 0 trains every weight
    alpha: Annotated[float, Field(ge=1e-6)] | None = None  # null: twice the rank
    targets: list[str] = field(default_factory=list)  # as [q_proj, v_proj]; empty: the blocks' linear layers

    def __post_init__(self) -> None:
        if not self.is_on and (self.alpha is not None or self.targets):
            raise RolloutError("lora.alpha and lora.targets need lora.rank, such as lora.rank=16.")

    @property
    def is_on(self) -> bool:
        return self.rank > 0 or self.path is not None


@dataclass
class TrainerConfig(Section):
    prefix = "trainer."
    class_path: str = BUILT_IN_TRAINER
    # null: 2e-5, or 1e-5 for the built-in task. With LoRA, ten times that.
    learning_rate: NonNegativeFloat | None = None
    warmup_steps: NonNegativeInt = 0  # the rate rises from 0 over this many steps
    # After the warm-up, linear and cosine fall over the rest of `steps`.
    # null: constant, or linear for the built-in task at its own rate.
    lr_schedule: Annotated[str, one_of("constant", "linear", "cosine")] | None = None
    min_lr_ratio: Fraction = 0  # the share of the rate that they fall to
    betas: list[Annotated[float, Field(ge=0, le=0.999999)]] = field(default_factory=lambda: [0.9, 0.999])
    eps: Annotated[float, Field(ge=1e-30)] = 1e-8  # AdamW's, as the betas are
    weight_decay: NonNegativeFloat = 0
    max_grad_norm: Annotated[float, Field(ge=1e-12)] = 1
    routing_replay: bool = False  # a mixture of experts is trained with the experts that the engine chose
    freeze_vision_tower: bool = True  # false trains it too, with its projector
    # What an update plans to allocate at most. null: 90% of what is free.
    memory_gib: Annotated[float, Field(ge=0.001)] | None = None

    # These three are chosen from the GPU's memory where they are null.
    micro_batch_tokens: PositiveInt | None = None  # per worker, with prompts; a longer sample goes alone
    gradient_checkpointing: bool | None = None  # true recomputes every layer, and false none
    offload: bool | None = None  # true leaves the GPU while the engine is awake, and false stays

    def __post_init__(self) -> None:
        if self.min_lr_ratio and not self.rate_falls:
            raise RolloutError("trainer.min_lr_ratio needs trainer.lr_schedule=linear or cosine.")
        if len(self.betas) != 2:
            raise RolloutError(f"trainer.betas must be two numbers, such as [0.9,0.99], not {self.betas}.")
        if self.class_path == RELEASED_TRAINER:
            self.class_path = BUILT_IN_TRAINER
        if self.class_path != BUILT_IN_TRAINER:  # only that one is known to choose them itself
            self.micro_batch_tokens = self.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS
            self.gradient_checkpointing = bool(self.gradient_checkpointing)
            self.offload = self.offload is not False

    @property
    def rate_falls(self) -> bool:
        return self.lr_schedule in ("linear", "cosine")
