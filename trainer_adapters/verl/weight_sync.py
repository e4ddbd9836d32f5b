"""The part that lives in each trainer worker: it wakes its replica and sends its own engine the weights."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain
from typing import Any

import ray
import torch
import torch.distributed as dist
from verl.workers.rollout.base import BaseRollout

from rollout import RolloutError
from rollout.models.adapter import AdapterSpec
from rollout.workers.ray_internals import expect_blocking_calls
from trainer_adapters.shared.lora import NeedsMerging, unmerged_spec
from trainer_adapters.shared.support import refuse_unsupported
from trainer_adapters.verl import internals, settings


class WeightSync(BaseRollout):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        settings.check(self.config)
        expect_blocking_calls()
        self._replica, self._place = divmod(dist.get_rank(), self.config.tensor_model_parallel_size)
        self.unsent_base: Callable[[], Iterable[tuple[str, torch.Tensor]]] | None = None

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
        """With an unmerged adapter, `weights` are that alone."""
        if self.unsent_base:
            weights = chain(weights, self.unsent_base())
        link = await self._server.begin_update.remote(self._place)
        await self._server.commit_update.remote(self._place, link.send(weights), global_steps)
        self.unsent_base = None


def prepare_lora(actor: Any) -> AdapterSpec | None:
    """Runs in each trainer worker's actor. Returns the adapter that its engine needs, if any."""
    worker = internals.worker_with_rollout(actor)
    sync = worker.rollout
    if not settings.has_unmerged_lora(sync.model_config):
        return None
    model = internals.peft_model_of(worker)
    refuse_unsupported({"model.lora.merge=True, or FSDP with model.lora_rank": model is not None})
    sync.unsent_base = internals.take_over_base_sync(worker)
    try:
        return unmerged_spec(model, settings.options(sync.config))
    except NeedsMerging as reason:
        raise RolloutError(
            f"The engine cannot run this adapter unmerged. {reason} Set model.lora.merge=True."
        ) from None
