"""All of a training run's settings, and the checks that span their sections."""

from dataclasses import dataclass, field
from typing import Any

from rollout.config.data import DataConfig
from rollout.config.episodes import EpisodesConfig, PartialConfig
from rollout.config.generation import GenerationConfig, require_whole_replicas
from rollout.config.learning import AlgorithmConfig, LoraConfig, TeacherConfig, TrainerConfig
from rollout.config.rewards import ClassifierConfig, JudgeConfig, ScoringConfig
from rollout.config.running import (
    CheckpointConfig,
    GuardConfig,
    RayConfig,
    RecoveryConfig,
    SamplesConfig,
    SyncConfig,
    ValidationConfig,
    WandbConfig,
)
from rollout.engine.exactness import refuse_inexact
from rollout.errors import RolloutError, require_choice, require_integer, require_number


@dataclass(kw_only=True)
class PolicyConfig(GenerationConfig):
    """The engines and the trainers, without the data and rewards of `rollout train`."""

    steps: int
    seed: int
    workers: int
    tensor_parallel: int
    sleep_level: int
    output_dir: str
    algorithm: AlgorithmConfig
    trainer: TrainerConfig
    lora: LoraConfig
    sync: SyncConfig
    guard: GuardConfig
    recovery: RecoveryConfig
    ray: RayConfig
    teacher: TeacherConfig = field(default_factory=TeacherConfig)

    def __post_init__(self) -> None:
        require_choice("device", self.device, ["auto", "cpu", "cuda"])
        require_whole_replicas(self.workers, self.tensor_parallel)
        require_integer("seed", self.seed, 0, 2**63 - 1)
        self._check_training()

    def _check_training(self) -> None:
        require_integer("steps", self.steps, 1)
        require_choice("sleep_level", self.sleep_level, [1, 2])
        if self.algorithm.teacher_coef and not self.teacher.path:
            raise RolloutError("Distillation needs a teacher. Name a model in teacher.path.")
        if self.exact:
            refuse_inexact(self._obstacles_to_exact_mode())

    def _obstacles_to_exact_mode(self) -> dict[str, bool]:
        return {
            "lora.rank, as the engine rounds merged weights": self.lora.rank > 0,
            "guard.logprob_gap, as no gap is allowed": self.guard.logprob_gap is not None,
        }


@dataclass(kw_only=True)
class TrainConfig(PolicyConfig):
    prompts_per_step: int
    data: DataConfig
    reward: Any
    """One name, several or none; a list once it has been checked."""
    reward_weights: list[float] | None
    scoring: ScoringConfig
    episodes: EpisodesConfig
    partial: PartialConfig
    validation: ValidationConfig
    checkpoint: CheckpointConfig
    samples: SamplesConfig
    wandb: WandbConfig
    allow_changes: bool = False
    reward_options: dict[str, Any] = field(default_factory=dict)
    classifier: ClassifierConfig = field(default_factory=ClassifierConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)

    def __post_init__(self) -> None:
        if not isinstance(self.validation, ValidationConfig):  # a program may give a plain Schedule
            self.validation = ValidationConfig(self.validation.every)
        if self.teacher.path and self.validation.temperature is None:  # only such samples measure a KL
            self.validation.temperature = self.sampling.temperature
        self.validation.params(self.sampling)
        self._check_rewards()
        self._check_reward_models()
        super().__post_init__()

    @property
    def has_reward_models(self) -> bool:
        return bool(self.classifier.path or self.judge.path)

    def _check_training(self) -> None:
        if self.algorithm.is_supervised:
            self._refuse_rl_settings()
        super()._check_training()
        require_integer("validation.every", self.validation.every, 0)
        require_integer("checkpoint.every", self.checkpoint.every, 0)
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
        algorithm = self.algorithm
        is_set = {
            "teacher.path": self.teacher.path,
            "algorithm.advantage": algorithm.advantage != "none",
            "algorithm.kl_coef": algorithm.kl_coef,
            "algorithm.teacher_coef": algorithm.teacher_coef,
            "algorithm.dynamic_sampling": algorithm.dynamic_sampling,
            "partial.extra_prompts": self.partial.extra_prompts,
            "episodes.tools": self.episodes.tools,
            "episodes.environment": self.episodes.environment,
            "trainer.routing_replay": self.trainer.routing_replay,
        }
        if keys := [key for key, value in is_set.items() if value]:
            raise RolloutError(f"Supervised training would ignore {', '.join(keys)}. Leave that out.")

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
        if extra and self.episodes.environment:
            raise RolloutError(
                "An environment's state cannot be saved in a checkpoint. Use tools, or no partial rollouts."
            )

    def _check_rewards(self) -> None:
        if self.reward in ("auto", ["auto"]):
            self.reward = None if self.algorithm.is_supervised else "gsm8k"
        if not isinstance(self.reward, list):
            self.reward = [] if self.reward is None else [self.reward]
        if not all(isinstance(name, str) for name in self.reward):
            raise RolloutError(f"reward must be a name or a list of names, not {self.reward!r}.")
        if not self.reward and self.algorithm.advantage != "none":
            raise RolloutError(
                "reward must be a name or a list of names. Only algorithm.advantage=none, as in "
                "algorithm=distillation, learns without one."
            )
        if not self.reward and self.algorithm.dynamic_sampling:
            raise RolloutError("algorithm.dynamic_sampling chooses prompts by their rewards. Name a reward.")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward):
            raise RolloutError(
                f"There are {len(self.reward)} rewards and {len(self.reward_weights)} reward_weights. "
                "Give one weight for each."
            )
        for weight in self.reward_weights or ():
            require_number("Each of reward_weights", weight, -1e6, 1e6)

    def _check_reward_models(self) -> None:
        for name, path in (("classifier", self.classifier.path), ("judge", self.judge.path)):
            if (name in self.reward) != bool(path):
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
        """Nothing is trained."""
