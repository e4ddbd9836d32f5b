"""Starts one server beside each of veRL's trainer workers, on its GPU. A replica's first one leads."""

import asyncio
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from trainer_adapters.shared.support import refuse_unsupported, warn_ignored
from trainer_adapters.verl import settings
from trainer_adapters.verl.internals import set_server
from trainer_adapters.verl.server import Server

ROUTER_CONFIG = Path(__file__).with_name("router.yaml")


class Replica(RolloutReplica):
    def __init__(self, replica_rank: int, config: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(replica_rank, config, *arguments, **keywords)
        refuse_unsupported(
            {
                "to serve the policy, not a reward or teacher model": not (
                    self.is_reward_model or self.is_teacher_model
                )
            }
        )
        if replica_rank == 0:
            warn_ignored(settings.ignored(self.config))
        if self.config.router_config_path is None:  # veRL builds its router next, from this same config
            config.router_config_path = str(ROUTER_CONFIG)

    async def launch_servers(self) -> None:
        refuse_unsupported(
            {"to share the trainer's GPUs (the hybrid engine)": self.rollout_mode == RolloutMode.HYBRID}
        )

        servers = await asyncio.gather(*(self._place_server(place) for place in range(len(self.workers))))
        leader, rendezvous = servers[0], None
        if len(servers) > 1:
            nodes = await asyncio.gather(*(each.node.remote() for each in servers))
            rendezvous = await leader.host_rendezvous.remote(len(servers), len(set(nodes)) == 1)
        arguments = self.config, self.model_config, self.replica_rank
        await asyncio.gather(
            *(each.start.remote(*arguments, place, servers, rendezvous) for place, each in enumerate(servers))
        )
        set_server(self, leader, settings.server_name(self.replica_rank * len(servers)))

    async def _place_server(self, place: int) -> Any:
        def locate(_worker: object) -> tuple[str, list[str], int]:
            context = ray.get_runtime_context()
            return context.get_node_id(), context.get_accelerator_ids().get("GPU", []), dist.get_rank()

        node, gpus, rank = await self.workers[place].__ray_call__.remote(locate)
        # The worker has reserved the GPU, so the server asks Ray for none and is told which it is.
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        }
        return (
            ray.remote(Server)
            .options(
                name=settings.server_name(rank),
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                runtime_env={"env_vars": variables},
                max_concurrency=2**16,  # a call to sleep or abort must never queue behind requests
            )
            .remote()
        )
