"""Where actors go: one bundle of a placement group for each rank, shared by its engine and its trainer."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout.config import RayConfig
from rollout.errors import RolloutError
from rollout.workers.calls import Call, Deadline, Failure, answers, silent_ranks

logger = logging.getLogger(__name__)
MOST_DEFAULT_CPUS = 8
# What an engine asks for beside actors that are not ours: enough for Ray to give it the bundle's GPU.
SLIVER = 0.01
PLACEMENT_TIMEOUT_S = 120.0


@runtime_checkable
class Placement(Protocol):
    @property
    def device(self) -> str:
        """cpu or cuda."""

    def start_actor(self, actor_class: type, rank: int) -> Any: ...


@dataclass(frozen=True)
class Bundles:
    group: PlacementGroup
    device: str
    threads: int
    by_rank: Sequence[int]
    actor_cpus: float
    actor_gpus: float
    _early: defaultdict[tuple[type, int], list[Any]] = field(default_factory=lambda: defaultdict(list))

    def start_early(self, actor_class: type, count: int = 1) -> None:
        """Keeps that many in each bundle for `start_actor`, so that they import while others start.

        Until it gets a call, an actor must not touch its GPU, whose free memory is yet to be measured.
        """
        for rank in range(len(self.by_rank)):
            actors = self._early[actor_class, rank]
            actors += [self._new_actor(actor_class, rank) for _ in range(count - len(actors))]

    def start_actor(self, actor_class: type, rank: int) -> Any:
        early = self._early[actor_class, rank]
        return early.pop(0) if early else self._new_actor(actor_class, rank)

    def _new_actor(self, actor_class: type, rank: int) -> Any:
        options = self.options(rank)
        if self.device == "cuda":
            # Our actors use the first GPU that they see, so even where a cluster has switched it off,
            # Ray must hide the others.
            options["runtime_env"] = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0"}}
        return ray.remote(actor_class).options(**options).remote(self.device, self.threads)

    def options(self, rank: int) -> dict[str, Any]:
        return {
            "num_cpus": self.actor_cpus,
            "num_gpus": self.actor_gpus if self.device == "cuda" else 0,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.by_rank[rank]),
        }

    def run_on_each_node(self, function: Callable[[], object], deadline: Deadline) -> None:
        node_of = placement_group_table(self.group)["bundles_to_node_id"]
        task = ray.remote(lambda: function())
        calls: dict[int, Call[object]] = {}
        for bundle in {node: bundle for bundle, node in node_of.items()}.values():
            strategy = PlacementGroupSchedulingStrategy(self.group, bundle)
            calls[bundle] = Call(task.options(num_cpus=0, scheduling_strategy=strategy).remote(), "a task")
        for bundle, result in answers(calls, deadline):
            if isinstance(result, Failure):
                raise RolloutError(f"A task on node {node_of[bundle]} {result.reason}.")

    def close(self) -> None:
        """Also ends the actors in it."""
        if ray.is_initialized():  # or the call would start another Ray
            remove_placement_group(self.group)


def reserve(
    workers: int,
    tensor_parallel: int,
    device: object,
    config: RayConfig | None = None,
    holds_cpus: bool = False,
) -> Bundles:
    """Without `holds_cpus`, they are left to the caller's own tasks and actors."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    device = _device_type(device, has_gpus=any(node.get("GPU") for node in nodes))
    nodes = [node for node in nodes if device == "cpu" or node.get("GPU")]
    cpus_each = int(min((node["CPU"] for node in nodes), default=1)) // workers
    threads = (config and config.cpus_per_worker) or max(1, min(MOST_DEFAULT_CPUS, cpus_each))
    cpus = threads if holds_cpus else SLIVER
    bundle: dict[str, float] = {"CPU": cpus, "GPU": 1} if device == "cuda" else {"CPU": cpus}

    lower = "Lower workers or ray.cpus_per_worker" if holds_cpus else "Lower workers"
    room = int(sum(min(node[name] // amount for name, amount in bundle.items()) for node in nodes))
    if room < workers:
        raise RolloutError(
            f"workers={workers} each need {bundle}, but Ray's nodes have room for {room}. "
            f"{lower}, add nodes, or change device."
        )
    group = placement_group([bundle] * workers, strategy="PACK")
    timeout_s = config.placement_timeout_s if config else PLACEMENT_TIMEOUT_S
    if not group.wait(timeout_s):
        remove_placement_group(group)
        remedy = "raise ray.placement_timeout_s" if config else "give placement_group= to share your own"
        raise RolloutError(
            f"{workers} x {bundle} did not come free in {timeout_s:g} s, as other jobs hold the cluster. "
            f"{lower}, or {remedy}."
        )
    by_rank = order_by_node(_nodes_of(group, range(workers)), tensor_parallel)
    _warn_if_split(_nodes_of(group, by_rank), tensor_parallel)
    # An engine, a trainer, a classifier and a judge may share a bundle.
    return Bundles(group, device, threads, by_rank, actor_cpus=cpus / 4, actor_gpus=0.25)


def borrow(group: PlacementGroup, workers: int, tensor_parallel: int, device: object) -> Bundles:
    """The caller's group. Each rank takes the bundle of its own number, as the caller's trainers do."""
    if not isinstance(group, PlacementGroup):
        raise RolloutError(f"placement_group must be one of Ray's, not a {type(group).__name__}.")
    specs = group.bundle_specs[:workers]
    device = _device_type(device, has_gpus=any(spec.get("GPU") for spec in specs))
    if len(specs) < workers or (device == "cuda" and not all(0 < spec.get("GPU", 0) <= 1 for spec in specs)):
        need = "a bundle with one GPU" if device == "cuda" else "a bundle"
        raise RolloutError(f"workers={workers} each need {need}, but the placement group has {specs}.")
    if not group.wait(PLACEMENT_TIMEOUT_S):
        raise RolloutError(f"Ray has not placed the placement group in {PLACEMENT_TIMEOUT_S:g} s.")
    _warn_if_split(_nodes_of(group, range(workers)), tensor_parallel)
    threads = max(1, int(min(spec.get("CPU", 0) for spec in specs)))
    bundles = Bundles(group, device, threads, range(workers), actor_cpus=0, actor_gpus=SLIVER)
    if device == "cuda":
        _require_room(bundles)
    return bundles


def _require_room(bundles: Bundles) -> None:
    """Ray would keep an actor that does not fit waiting for ever."""
    probe = ray.remote(lambda: None)
    calls: dict[int, Call[None]] = {
        rank: Call(probe.options(**bundles.options(rank)).remote(), "a task") for rank in bundles.by_rank
    }
    if full := silent_ranks(calls, PLACEMENT_TIMEOUT_S):
        for rank in full:
            ray.cancel(calls[rank].reference)
        raise RolloutError(
            f"Bundle {full[0]} of the placement group has no {SLIVER} of its GPU free for an engine. "
            "Start your own actors with less than all of it, such as num_gpus=0.5."
        )


def _device_type(device: object, has_gpus: bool) -> str:
    if str(device) not in ("auto", "cpu", "cuda"):
        raise RolloutError(
            f"device must be auto, cpu or cuda, not {device!r}: Ray gives each worker its GPU. "
            "To choose among them, set CUDA_VISIBLE_DEVICES before Ray starts."
        )
    if device == "auto":
        return "cuda" if has_gpus else "cpu"
    return str(device)


def _nodes_of(group: PlacementGroup, bundles: Sequence[int]) -> list[str]:
    node_of = placement_group_table(group)["bundles_to_node_id"]
    return [node_of[bundle] for bundle in bundles]


def _warn_if_split(rank_nodes: Sequence[str], replica_size: int) -> None:
    if split := split_replicas(rank_nodes, replica_size):
        logger.warning(
            "%d of the tensor-parallel replicas span nodes, which is slow. "
            "Choose a tensor_parallel that divides each node's free GPUs.",
            len(split),
        )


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
