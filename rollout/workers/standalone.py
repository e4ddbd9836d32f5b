"""The engine of a command that has no trainer."""

from typing import TYPE_CHECKING, Any, TypeAlias

from rollout.config import StandaloneConfig
from rollout.engine.engine import Engine

if TYPE_CHECKING:
    from rollout.workers.rollout_workers import RolloutWorkers

AnyEngine: TypeAlias = "Engine | RolloutWorkers"


def open_engine(config: StandaloneConfig, **changes: Any) -> AnyEngine:
    """One worker runs in this process, and needs no Ray. Use the result as a context manager."""
    keywords = config.engine_keywords(**changes)
    if config.workers == 1:
        return Engine(config.model.path, **keywords)
    from rollout.workers.rollout_workers import RolloutWorkers

    return RolloutWorkers(
        config.model.path, workers=config.workers, tensor_parallel=config.tensor_parallel, **keywords
    )
