"""The settings of a Policy and of a training run, and the checks that span their sections."""

from dataclasses import asdict, field, replace
from datetime import datetime
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass

from rollout.config.data import DataConfig
from rollout.config.episodes import EpisodesConfig, PartialConfig
from rollout.config.generation import GenerationConfig, SamplingConfig, require_whole_replicas
from rollout.config.learning import (
    BUILT_IN_TRAINER,
    DEFAULT_LEARNING_RATE,
    LORA_RATE_FACTOR,
    OTHER_MODELS,
    AlgorithmConfig,
    CriticConfig,
    LoraConfig,
    ReferenceConfig,
    TeacherConfig,
    TrainerConfig,
)
from rollout.config.rewards import ClassifierConfig, CodeConfig, JudgeConfig, ScoringConfig
from rollout.config.running import (
    CheckpointConfig,
    GuardConfig,
    RayConfig,
    RecoveryConfig,
    SamplesConfig,
    SyncConfig,
    TensorboardConfig,
    ValidationConfig,
    WandbConfig,
)
from rollout.config.section import PositiveInt, one_of
from rollout.engine.exactness import refuse_inexact
from rollout.errors import RolloutError, require_integer

ADAPTER_BUCKET_MIB = 8
DEFAULT_REWARD = "gsm8k"


@dataclass
class PolicyConfig(GenerationConfig):
    """The engines and the trainers, without the data and rewards of `rollout train`."""

    device: Annotated[str, one_of("auto", "cpu", "cuda")] = "auto"
    steps: PositiveInt = 10
    seed: Annotated[int, Field(ge=0, le=2**63 - 1)] = 0
    workers: int = 1  # each is an engine and a trainer that share a GPU
    tensor_parallel: int = 1  # how many workers' engines share one copy of the model
    # The most of each GPU to use, which is otherwise all that is free.
    gpu_memory_gib: Annotated[float, Field(ge=0.001, le=1e6)] | None = None
    sleep_level: Annotated[int, Field(ge=1, le=2)] = 2  # 1 also keeps the engine's weights on the host
    # Name an earlier run's to resume it.
    output_dir: str = field(default_factory=lambda: f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}")
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    sync: SyncConfig = field(default_factory=SyncConfig)
    guard: GuardConfig = field(default_factory=GuardConfig)
    recovery: RecoveryConfig = field(default_factory=RecoveryConfig)
    ray: RayConfig = field(default_factory=RayConfig)

    def __post_init__(self) -> None:
        require_whole_replicas(self.workers, self.tensor_parallel)
        self._check_training()

    def peak_rate(self, default: float = DEFAULT_LEARNING_RATE) -> float:
        """`default` is that for training every weight."""
        if self.trainer.learning_rate is not None:
            return self.trainer.learning_rate
        return default * LORA_RATE_FACTOR if self.lora.is_on else default

    @property
    def other_models(self) -> dict[str, str]:
        """The paths of those that have one, by section."""
        return {name: path for name in OTHER_MODELS if (path := getattr(self, name).path)}

    @property
    def runs_adapter(self) -> bool:
        """Whether the engines get the adapter unmerged. A user's trainer sends them whole weights."""
        return self.lora.is_on and self.trainer.class_path == BUILT_IN_TRAINER

    @property
    def bucket_mib(self) -> float:
        """An adapter is small, and the two sides overlap only if it fills several buckets."""
        return min(self.sync.bucket_mib, ADAPTER_BUCKET_MIB) if self.runs_adapter else self.sync.bucket_mib

    @property
    def obstacle_to_sharing(self) -> str | None:
        """Why an engine that runs an adapter cannot read its trainer's copy of the base, if it cannot."""
        if self.tensor_parallel > 1:
            return "tensor_parallel gives an engine only a part of it"
        if self.sync.transport == "shared_memory":
            return "sync.transport=shared_memory rules out CUDA IPC"
        return None

    def _check_training(self) -> None:
        if self.algorithm.teacher_coef and not self.teacher.path:
            raise RolloutError("Distillation needs a teacher. Name a model in teacher.path.")
        if self.reference.path and not self.algorithm.has_reference:
            raise RolloutError("Nothing would read reference.path. Set algorithm.kl_coef, or leave it out.")
        if self.critic.path and not self.algorithm.has_critic:
            raise RolloutError("Nothing would read critic.path. Set algorithm=ppo, or leave it out.")
        if not self.trainer.freeze_vision_tower and (self.lora.is_on or self.engine.images is False):
            raise RolloutError(
                "A vision tower can be trained neither with LoRA nor with engine.images=false."
            )
        if self.exact:
            refuse_inexact(self._obstacles_to_exact_mode())

    def _obstacles_to_exact_mode(self) -> dict[str, bool]:
        return {
            "lora.rank or an adapter": self.lora.is_on,
            "guard.logprob_gap, as no gap is allowed": self.guard.logprob_gap is not None,
        }


@dataclass
class TrainConfig(PolicyConfig):
    # A null max_tokens is 16 for the built-in task, and 256 for a file.
    sampling: SamplingConfig = field(default_factory=lambda: SamplingConfig(n=8, max_tokens=None))
    prompts_per_step: int = 8
    epochs: PositiveInt | None = None  # passes over the training rows, in place of steps
    allow_changes: bool = False  # resume although settings that affect what is learnt differ
    data: DataConfig = field(default_factory=DataConfig)
    # gsm8k, math, exact, code, format, environment, reasoning_gym, classifier, judge, FILE.py:FUNCTION, or a
    # list. auto is gsm8k, environment for an agent, or none with algorithm=sft. null is for distillation
    # alone. Once checked, it is a list.
    reward: Any = "auto"
    reward_weights: list[Annotated[float, Field(ge=-1e6, le=1e6)]] | None = None  # null gives each reward 1
    # Keyword arguments of your own rewards: KEY for all that take it, NAME.KEY for one.
    reward_options: dict[str, Any] = field(default_factory=dict)
    # {DATA_SOURCE: REWARD or a list}, for rows with that data_source. The others get `reward`.
    reward_by_source: dict[str, Any] = field(default_factory=dict)
    scoring: ScoringConfig = field(default_factory=ScoringConfig)
    code: CodeConfig = field(default_factory=CodeConfig)
    classifier: ClassifierConfig = field(default_factory=ClassifierConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)
    episodes: EpisodesConfig = field(default_factory=EpisodesConfig)
    partial: PartialConfig = field(default_factory=PartialConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    samples: SamplesConfig = field(default_factory=SamplesConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    tensorboard: TensorboardConfig = field(default_factory=TensorboardConfig)

    def __post_init__(self) -> None:
        if self.data.verifiers_source and not self.episodes.agent:
            self.episodes = replace(self.episodes, agent="verifiers")
        if self.reward in ("auto", ["auto"]):
            usual = "environment" if self.episodes.agent else DEFAULT_REWARD
            self.reward = None if self.algorithm.is_supervised else usual
        self._list_rewards()
        if self.algorithm.is_supervised:
            self._refuse_rl_settings()
        if self.teacher.path and self.validation.temperature is None:  # only such samples measure a KL
            self.validation.temperature = self.sampling.temperature
        self.validation.params(self.sampling)
        self.checkpoint.settle_best_is()
        self._check_rewards()
        self._check_reward_models()
        self._check_code()
        super().__post_init__()

    @property
    def length_key(self) -> str:
        """The key that says how long the run is, for messages."""
        return "steps" if self.epochs is None else "epochs"

    @property
    def all_rewards(self) -> list[str]:
        """`reward`, and then the others of `reward_by_source`."""
        mapped = {name for names in self.reward_by_source.values() for name in names}
        return self.reward + sorted(mapped - set(self.reward))

    def rewards_of(self, data_source: str | None) -> list[str]:
        return self.reward_by_source.get(data_source or "", self.reward)

    @property
    def has_reward_models(self) -> bool:
        return bool(self.classifier.path or self.judge.path)

    @property
    def obstacle_to_sharing(self) -> str | None:
        if self.judge.path and self.engine.gpu_memory_utilization is None:
            return "the judge takes most of the GPU unless engine.gpu_memory_utilization is set"
        return super().obstacle_to_sharing

    def _check_training(self) -> None:
        super()._check_training()
        require_integer(
            "prompts_per_step (one for each worker, and for each update)",
            self.prompts_per_step,
            max(self.workers, self.algorithm.updates_per_step),
        )
        if not self.algorithm.is_supervised:
            self._check_sampling()
            self._check_teacher()
            self._check_partial_rollouts()

    def _obstacles_to_exact_mode(self) -> dict[str, bool]:
        return super()._obstacles_to_exact_mode() | {
            "partial.extra_prompts, whose tokens come from older weights": self.partial.extra_prompts > 0
        }

    def _refuse_rl_settings(self) -> None:
        supervised = AlgorithmConfig(
            name=self.algorithm.name, advantage="none", loss="cross_entropy", importance_cap=None
        )
        keys = _differences(self.algorithm, supervised)
        for section in (self.teacher, self.episodes, self.partial, self.guard):
            keys += _differences(section, type(section)())
        if self.trainer.routing_replay:
            keys.append("trainer.routing_replay")
        if self.data.drop_solved:
            keys.append("data.drop_solved")
        if keys:
            raise RolloutError(
                f"Supervised training would ignore {', '.join(keys)}. Use algorithm=sft, and leave that out."
            )
        schedule = ValidationConfig(every=self.validation.every, at_start=self.validation.at_start)
        sampled = _differences(self.validation, schedule)
        if sampled and not self.all_rewards:
            raise RolloutError(
                f"algorithm=sft samples only to validate by a reward. Name one, or leave out {sampled[0]}."
            )

    def _check_sampling(self) -> None:
        if self.sampling.temperature == 0:
            raise RolloutError("Training needs samples that vary. Set sampling.temperature above 0.")
        if self.sampling.n < 2 and (self.algorithm.dynamic_sampling or self.algorithm.compares_samples):
            raise RolloutError(
                "This algorithm learns from the differences between a prompt's samples. "
                "Set sampling.n to 2 or more."
            )

    def _check_teacher(self) -> None:
        algorithm = self.algorithm
        if self.teacher.path and not (algorithm.teacher_coef or algorithm.has_own_loss):
            raise RolloutError(
                "Nothing would learn from teacher.path. Set algorithm=distillation or algorithm.teacher_coef."
            )
        if algorithm.advantage == "none" and not (algorithm.teacher_coef or algorithm.has_own_loss):
            raise RolloutError(
                "algorithm.advantage=none ignores rewards. Set algorithm.teacher_coef, or your own loss."
            )

    def _check_partial_rollouts(self) -> None:
        extra = self.partial.extra_prompts
        require_integer("partial.extra_prompts (at most prompts_per_step)", extra, 0, self.prompts_per_step)
        may_correct_itself = self.algorithm.loss == "dppo" or self.algorithm.has_own_loss
        if extra and self.algorithm.importance_cap is None and not may_correct_itself:
            raise RolloutError(
                "Partial rollouts need algorithm.importance_cap, to correct for older weights."
            )

    def _list_rewards(self) -> None:
        self.reward = [] if self.reward is None else _as_names("reward", self.reward)
        self.reward_by_source = {
            source: _as_names(f"reward_by_source.{source}", names)
            for source, names in self.reward_by_source.items()
            if names is not None  # which takes back what a file has said
        }
        for source, names in self.reward_by_source.items():
            if not source or not names or len(set(names)) < len(names):
                raise RolloutError(
                    f"reward_by_source gives {source!r} the rewards {names}. Name a data_source, and one or "
                    "more rewards for it, each once."
                )

    def _check_rewards(self) -> None:
        lists = [names for names in (self.reward, *self.reward_by_source.values()) if names]
        if len({"environment" in names for names in lists}) > 1:
            raise RolloutError(
                "Every row has an episode, so the reward environment is for all rows or for none. Put it in "
                "reward and in each list of reward_by_source, or in neither."
            )
        if not self.all_rewards and self.algorithm.advantage != "none":
            raise RolloutError(
                "reward must be a name or a list of names. Only algorithm.advantage=none, as in "
                "algorithm=distillation, learns without one."
            )
        if not self.all_rewards and self.algorithm.dynamic_sampling:
            raise RolloutError("algorithm.dynamic_sampling chooses prompts by their rewards. Name a reward.")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward):
            raise RolloutError(
                f"There are {len(self.reward)} rewards and {len(self.reward_weights)} reward_weights. "
                "Give one weight for each."
            )

    def _check_code(self) -> None:
        timeouts = {"scoring": self.scoring.timeout_s} if "code" in self.all_rewards else {}
        if "python" in self.episodes.tools:
            timeouts["episodes"] = self.episodes.timeout_s
        if not timeouts and (keys := _differences(self.code, CodeConfig())):
            raise RolloutError(f"Nothing would read {keys[0]}. It is for reward=code and the python tool.")
        for section, seconds in timeouts.items():
            if self.code.timeout_s >= seconds:  # a program that loops would pass for a failed sandbox
                raise RolloutError(
                    f"code.timeout_s={self.code.timeout_s:g} needs a larger {section}.timeout_s."
                )

    def _check_reward_models(self) -> None:
        for name, path in (("classifier", self.classifier.path), ("judge", self.judge.path)):
            if (name in self.all_rewards) != bool(path):
                raise RolloutError(f"reward={name} and {name}.path go together. Set both, or neither.")
        if self.workers % self.judge.tensor_parallel:
            raise RolloutError(
                f"workers={self.workers} must be a multiple of "
                f"judge.tensor_parallel={self.judge.tensor_parallel}."
            )


@dataclass
class EvalConfig(TrainConfig):
    """Training's keys, so that a run's settings can be given as they are."""

    def _check_training(self) -> None:
        """Nothing is trained, so its limits do not hold."""
        if self.algorithm.is_supervised and not self.all_rewards:
            raise RolloutError("rollout eval measures a reward, and algorithm=sft has none. Name one.")


def _as_names(key: str, value: Any) -> list[str]:
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise RolloutError(f"{key} must be a name or a list of names, not {names!r}.")
    return names


def _differences(section: Any, other: Any) -> list[str]:
    return [section.prefix + name for name, value in asdict(section).items() if value != getattr(other, name)]
