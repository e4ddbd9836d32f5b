"""The names in veRL that the adapter rests on, and that veRL does not promise to keep."""

import warnings
from typing import Any

from verl.workers.rollout import base

from rollout.models.versions import tested_ranges


def register_weight_sync(name: str, class_path: str) -> None:
    if hasattr(base, "_ROLLOUT_REGISTRY"):
        base._ROLLOUT_REGISTRY[name, "async"] = class_path
    else:  # veRL would hide an error
        warnings.warn(
            "This veRL has no _ROLLOUT_REGISTRY, which the rollout engine needs. "
            f"It supports verl{tested_ranges()['verl']}.",
            stacklevel=1,
        )


def set_server(replica: Any, server: Any, address: str) -> None:
    """veRL sends the replica's requests to this actor, and knows it by this address."""
    replica.servers = [server]
    replica._server_handle = server
    replica._server_address = address
