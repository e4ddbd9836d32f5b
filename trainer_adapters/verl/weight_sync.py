"""The part that lives in each trainer worker: it wakes its server and sends it the weights."""

import logging
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import ray
import torch
import torch.distributed as dist
from verl.workers.rollout.base import BaseRollout

from rollout.memory.cuda import CudaDriverError
from rollout.weights.layout import SentChecksums
from rollout.weights.transport import WeightSender
from trainer_adapters.verl import settings

logger = logging.getLogger(__name__)


class WeightSync(BaseRollout):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        settings.check(self.config, self.model_config)
        self._sender: WeightSender | None = None

    @cached_property
    def _server(self) -> Any:
        """Looked up late, since veRL builds this object before any server."""
        return ray.get_actor(settings.server_name(dist.get_rank()))

    async def resume(self, tags: list[str]) -> None:
        await self._server.wake_up.remote(tags, alone=True)

    async def release(self) -> None:
        if dist.get_rank() % self.config.tensor_model_parallel_size == 0:  # it tells the others
            await self._server.sleep.remote()

    async def update_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None, **_: Any
    ) -> None:
        server = self._server
        layout, device_type = await server.describe.remote()
        self._sender = self._sender or await self._share_buckets(device_type)
        checksums = SentChecksums(layout)
        last_call = server.begin_update.remote()
        for pieces in self._sender.fill(checksums.passing(weights), layout.dtype):
            await last_call  # the other bucket was being read while this one was filled
            last_call = server.drain_bucket.remote(pieces)
        await last_call
        await server.commit_update.remote(global_steps, checksums.result())

    async def _share_buckets(self, device_type: str) -> WeightSender:
        size = int(settings.own_option(self.config, "bucket_mib") * 2**20)
        try:
            device = (
                torch.device("cuda", torch.cuda.current_device())
                if device_type == "cuda"
                else torch.device("cpu")
            )
            sender = WeightSender(size, device)
            await self._server.open_buckets.remote(sender.handle)
        except CudaDriverError as error:
            logger.warning(
                "CUDA IPC is not available: %s Weights go through shared memory, which is slower.", error
            )
            return await self._share_buckets("cpu")
        return sender
