"""veRL's `verl.plugins` entry point. It only registers names, because veRL hides errors raised here."""

import warnings
from typing import Any

from verl.workers.rollout import base, replica

NAME = "rollout"
SUPPORTED = "veRL 0.9.1"


def _load_replica() -> Any:
    from trainer_adapters.verl.replica import Replica

    return Replica


replica.RolloutReplicaRegistry.register(NAME, _load_replica)
if not hasattr(base, "_ROLLOUT_REGISTRY"):
    warnings.warn(
        f"This veRL has no _ROLLOUT_REGISTRY, which the rollout engine needs. It supports {SUPPORTED}.",
        stacklevel=1,
    )
else:
    base._ROLLOUT_REGISTRY[NAME, "async"] = "trainer_adapters.verl.weight_sync.WeightSync"
