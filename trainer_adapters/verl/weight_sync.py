"""The part that lives in each trainer worker: it wakes its replica and sends its own engine the weights."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import ray
import torch
import torch.distributed as dist
from verl.workers.rollout.base import BaseRollout

from rollout.workers.ray_internals import expect_blocking_calls
from trainer_adapters.verl import settings


class WeightSync(BaseRollout):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        settings.check(self.config, self.model_config)
        expect_blocking_calls()
        self._replica, self._place = divmod(dist.get_rank(), self.config.tensor_model_parallel_size)

    @cached_property
    def _server(self) -> Any:
        """Looked up late, since veRL builds this object before any server."""
        return ray.get_actor(settings.server_name(self._replica))

    async def resume(self, tags: list[str]) -> None:
        await self._server.wake_up_together.remote(self._place, tags)

    async def release(self) -> None:
        if self._place == 0:
            await self._server.sleep.remote()

    async def update_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None, **_: Any
    ) -> None:
        link = await self._server.begin_update.remote(self._place)
        await self._server.commit_update.remote(self._place, link.send(weights), global_steps)
