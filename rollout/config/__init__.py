"""Every config key, with its type, limits, default and meaning."""

from rollout.config.data import DataConfig, PromptFileConfig, RowsConfig
from rollout.config.generation import (
    BenchConfig,
    GenerateConfig,
    GenerationConfig,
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
    TrainerConfig,
)
from rollout.config.rewards import ClassifierConfig, JudgeConfig
from rollout.config.running import CheckpointConfig, RayConfig, SamplesConfig, SyncConfig, ValidationConfig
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
    "EvalConfig",
    "GenerateConfig",
    "GenerationConfig",
    "JudgeConfig",
    "LoraConfig",
    "PolicyConfig",
    "PromptFileConfig",
    "RayConfig",
    "RowsConfig",
    "SamplesConfig",
    "SamplingConfig",
    "ServeConfig",
    "StandaloneConfig",
    "SyncConfig",
    "TrainConfig",
    "TrainerConfig",
    "ValidationConfig",
    "from_settings",
    "require_whole_replicas",
]
