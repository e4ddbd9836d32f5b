"""Starts one server beside each of veRL's trainer workers, on its GPU."""

from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from trainer_adapters.shared.support import refuse_unsupported
from trainer_adapters.verl import settings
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
        if self.config.router_config_path is None:  # veRL builds its router next, from this same config
            config.router_config_path = str(ROUTER_CONFIG)

    async def launch_servers(self) -> None:
        refuse_unsupported(
            {"to share the trainer's GPUs (the hybrid engine)": self.rollout_mode == RolloutMode.HYBRID}
        )

        def locate(_worker: object) -> tuple[str, list[str]]:
            context = ray.get_runtime_context()
            return context.get_node_id(), context.get_accelerator_ids().get("GPU", [])

        node, gpus = await self.workers[0].__ray_call__.remote(locate)
        # The worker has reserved the GPU, so the server asks Ray for none and is told which it is.
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        }
        self._server_address = settings.server_name(self.replica_rank)
        server: Any = (
            ray.remote(Server)
            .options(
                name=self._server_address,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                runtime_env={"env_vars": variables},
                max_concurrency=2**16,  # a call to sleep or abort must never queue behind requests
            )
            .remote()
        )
        self._server_handle, self.servers = server, [server]
        await server.start.remote(self.config, self.model_config, self.replica_rank)
