"""Starts the server of one of veRL's replicas."""

import asyncio
from pathlib import Path
from typing import Any

import ray
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from rollout.workers.ray_internals import call_in_actor
from trainer_adapters.shared.support import refuse_unsupported, warn_ignored
from trainer_adapters.verl import settings
from trainer_adapters.verl.internals import set_server
from trainer_adapters.verl.placement import locate
from trainer_adapters.verl.server import Server
from trainer_adapters.verl.weight_sync import prepare_lora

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
        calls = [call_in_actor(worker, locate) for worker in self.workers]
        places, name = await asyncio.gather(*calls), settings.server_name(self.replica_rank)
        specs = await asyncio.gather(*(call_in_actor(worker, prepare_lora) for worker in self.workers))
        # A call to sleep or abort must never queue behind requests.
        options = {"name": name, "scheduling_strategy": places[0].affinity, "max_concurrency": 2**16}
        server: Any = ray.remote(Server).options(**options).remote()
        await server.start.remote(self.config, self.model_config, self.replica_rank, places, specs[0])
        set_server(self, server, name)
