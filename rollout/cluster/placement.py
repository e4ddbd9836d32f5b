"""Reserves one bundle per worker. Its engine and trainer each take half, and so share its GPU."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout.cluster.calls import Failure, answers
from rollout.config import TrainConfig
from rollout.errors import RolloutError

logger = logging.getLogger(__name__)
MOST_DEFAULT_CPUS = 8


@dataclass(frozen=True)
class Placement:
    group: PlacementGroup
    device: str
    cpus_per_worker: int
    bundles: list[int]
    """By rank."""

    def start_actor(self, actor_class: type, rank: int) -> Any:
        return (
            ray.remote(actor_class)
            .options(
                num_cpus=self.cpus_per_worker / 2,
                num_gpus=0.5 if self.device == "cuda" else 0,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, self.bundles[rank]),
            )
            .remote(self.device, self.cpus_per_worker)
        )

    def run_on_each_node(self, function: Callable[[], object], timeout_s: float) -> None:
        node_of = placement_group_table(self.group)["bundles_to_node_id"]
        task = ray.remote(lambda: function())
        calls = {
            bundle: task.options(
                num_cpus=0, scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, bundle)
            ).remote()
            for bundle in {node: bundle for bundle, node in node_of.items()}.values()
        }
        for bundle, result in answers(calls, timeout_s, "recovery.start_timeout_s"):
            if isinstance(result, Failure):
                raise RolloutError(f"A task on node {node_of[bundle]} {result.reason}.")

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
    node_of = placement_group_table(group)["bundles_to_node_id"]
    bundle_nodes = [node_of[bundle] for bundle in range(config.workers)]
    bundles = order_by_node(bundle_nodes, config.tensor_parallel)
    if split := split_replicas([bundle_nodes[bundle] for bundle in bundles], config.tensor_parallel):
        logger.warning(
            "%d of the tensor-parallel replicas span nodes, which is slow. "
            "Choose a tensor_parallel that divides each node's free GPUs.",
            len(split),
        )
    return Placement(group, device, cpus, bundles)


def order_by_node(bundle_nodes: Sequence[str], replica_size: int) -> list[int]:
    """The bundle for each rank. Ray's own order can go from node to node, even when it packs."""
    by_node: defaultdict[str, list[int]] = defaultdict(list)
    for bundle, node in enumerate(bundle_nodes):
        by_node[node].append(bundle)
    in_whole_replicas, left_over = [], []
    for bundles in by_node.values():
        count = len(bundles) // replica_size * replica_size
        in_whole_replicas += bundles[:count]
        left_over += bundles[count:]
    return in_whole_replicas + left_over


def split_replicas(rank_nodes: Sequence[str], replica_size: int) -> list[int]:
    """The numbers of those that lie on more than one node."""
    starts = range(0, len(rank_nodes), replica_size)
    return [
        start // replica_size for start in starts if len(set(rank_nodes[start : start + replica_size])) > 1
    ]
