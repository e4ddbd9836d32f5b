"""Every config key, with its type, limits, default and meaning."""

from rollout.config.data import DataConfig, PromptFileConfig, RowsConfig
from rollout.config.episodes import EpisodesConfig, PartialConfig
from rollout.config.generation import (
    BenchConfig,
    EngineConfig,
    GenerateConfig,
    GenerationConfig,
    ModelConfig,
    SamplingConfig,
    ServeConfig,
    StandaloneConfig,
    require_whole_replicas,
)
from rollout.config.learning import (
    BUILT_IN_TRAINER,
    DEFAULT_MICRO_BATCH_TOKENS,
    AlgorithmConfig,
    LoraConfig,
    TeacherConfig,
    TrainerConfig,
)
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
from rollout.config.settings import CONFIG_FOLDER, from_settings
from rollout.config.training import EvalConfig, PolicyConfig, TrainConfig

__all__ = [
    "BUILT_IN_TRAINER",
    "CONFIG_FOLDER",
    "DEFAULT_MICRO_BATCH_TOKENS",
    "AlgorithmConfig",
    "BenchConfig",
    "CheckpointConfig",
    "ClassifierConfig",
    "DataConfig",
    "EngineConfig",
    "EpisodesConfig",
    "EvalConfig",
    "GenerateConfig",
    "GenerationConfig",
    "GuardConfig",
    "JudgeConfig",
    "LoraConfig",
    "ModelConfig",
    "PartialConfig",
    "PolicyConfig",
    "PromptFileConfig",
    "RayConfig",
    "RecoveryConfig",
    "RowsConfig",
    "SamplesConfig",
    "SamplingConfig",
    "ScoringConfig",
    "ServeConfig",
    "StandaloneConfig",
    "SyncConfig",
    "TeacherConfig",
    "TrainConfig",
    "TrainerConfig",
    "ValidationConfig",
    "WandbConfig",
    "from_settings",
    "require_whole_replicas",
]
