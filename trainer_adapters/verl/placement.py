"""Puts each engine on the GPU of one of veRL's trainer workers."""

from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@dataclass(frozen=True)
class TrainerPlace:
    node: str
    gpus: list[str]
    device: str

    @property
    def affinity(self) -> NodeAffinitySchedulingStrategy:
        return NodeAffinitySchedulingStrategy(self.node, soft=False)


def locate(_trainer: object) -> TrainerPlace:
    context, device = ray.get_runtime_context(), "cuda" if torch.cuda.is_available() else "cpu"
    return TrainerPlace(context.get_node_id(), context.get_accelerator_ids().get("GPU", []), device)


@dataclass(frozen=True)
class BesideTrainers:
    places: list[TrainerPlace]
    device: str

    def start_actor(self, actor_class: type, rank: int) -> Any:
        # The trainer has reserved the GPU, so the engine asks Ray for none and is told which it is.
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(self.places[rank].gpus),
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        }
        options = {"scheduling_strategy": self.places[rank].affinity, "runtime_env": {"env_vars": variables}}
        return ray.remote(actor_class).options(num_cpus=0, **options).remote(self.device, threads=1)
