"""Reserves one bundle per worker. Its engine and trainer each take half, and so share its GPU."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout.config import TrainConfig
from rollout.errors import RolloutError

MOST_DEFAULT_CPUS = 8


@dataclass(frozen=True)
class Placement:
    group: PlacementGroup
    device: str
    cpus_per_worker: int

    def start_actor(self, actor_class: type, rank: int) -> Any:
        return (
            ray.remote(actor_class)
            .options(
                num_cpus=self.cpus_per_worker / 2,
                num_gpus=0.5 if self.device == "cuda" else 0,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, rank),
            )
            .remote(self.device, self.cpus_per_worker)
        )

    def release(self) -> None:
        """Also ends the actors in it."""
        remove_placement_group(self.group)


def reserve(config: TrainConfig) -> Placement:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    device = config.device
    if device == "auto":
        device = "cuda" if any(node.get("GPU") for node in nodes) else "cpu"
    nodes = [node for node in nodes if device == "cpu" or node.get("GPU")]
    share = int(min((node["CPU"] for node in nodes), default=1)) // config.workers
    cpus = config.ray.cpus_per_worker or max(1, min(MOST_DEFAULT_CPUS, share))
    bundle: dict[str, float] = {"CPU": cpus, "GPU": 1} if device == "cuda" else {"CPU": cpus}

    room = int(sum(min(node[name] // amount for name, amount in bundle.items()) for node in nodes))
    if room < config.workers:
        raise RolloutError(
            f"workers={config.workers} each need {bundle}, but Ray's nodes have room for {room}. "
            "Lower workers or ray.cpus_per_worker, add nodes, or change device."
        )
    group = placement_group([bundle] * config.workers, strategy="PACK")
    if not group.wait(config.ray.placement_timeout_s):
        remove_placement_group(group)
        raise RolloutError(
            f"{config.workers} x {bundle} did not come free in {config.ray.placement_timeout_s:g} s, as "
            "other jobs hold the cluster. Lower workers or ray.cpus_per_worker, or raise "
            "ray.placement_timeout_s."
        )
    return Placement(group, device, cpus)
