"""Puts the engine behind TRL's GRPOTrainer. Only the name exported here is public."""

from trainer_adapters.trl.generation import use_rollout_engine

__all__ = ["use_rollout_engine"]
