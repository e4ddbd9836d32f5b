"""Puts the engine behind TRL's GRPOTrainer. Only the name exported here is public."""

from rollout.models.versions import warn_if_untested
from trainer_adapters.shared.processes import prepare_nccl_for_sleep

prepare_nccl_for_sleep()  # at import, because making a GRPOConfig starts torch.distributed
warn_if_untested("trl")  # before any import from TRL, which another release may break

from trainer_adapters.trl.generation import use_rollout_engine  # noqa: E402

__all__ = ["use_rollout_engine"]
