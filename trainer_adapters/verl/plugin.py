"""veRL's `verl.plugins` entry point. It only registers names, because veRL hides errors raised here."""

from typing import Any

from verl.workers.rollout.replica import RolloutReplicaRegistry

from trainer_adapters.verl.internals import register_weight_sync

NAME = "rollout"


def _load_replica() -> Any:
    from trainer_adapters.verl.replica import Replica

    return Replica


RolloutReplicaRegistry.register(NAME, _load_replica)
register_weight_sync(NAME, "trainer_adapters.verl.weight_sync.WeightSync")
