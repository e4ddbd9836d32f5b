"""A frozen model that scores the policy's tokens. It is on the device only while it does."""

from dataclasses import replace

import torch
from torch.distributed.device_mesh import DeviceMesh

from rollout.config import LoraConfig, TrainConfig
from rollout.errors import RolloutError
from rollout.models.description import LINEAR_ATTENTION, layer_types_of
from rollout.training.failures import failing_together
from rollout.training.micro_batches import MicroBatch
from rollout.training.networks import load_policy, reshard
from rollout.training.offload import HostCopy
from rollout.training.ranks import Ranks
from rollout.weights.files import find_model


class Teacher:
    def __init__(
        self, config: TrainConfig, mesh: DeviceMesh, ranks: Ranks, device: torch.device, drawable_ids: int
    ) -> None:
        path, load_format = config.teacher.path, config.teacher.load_format
        assert path is not None
        as_model = replace(
            config,
            model=replace(config.model, path=path, load_format=load_format),
            engine=replace(config.engine, quantization=None),
            lora=LoraConfig(rank=0, alpha=None, targets=[]),
            exact=False,
        )
        source = find_model(path, weights=load_format != "dummy")
        self.network = load_policy(source, as_model, mesh, trainable=False, drawable_ids=drawable_ids)
        self.is_hybrid = LINEAR_ATTENTION in layer_types_of(self.network.model.config)
        self._ranks = ranks
        self._weights = HostCopy(self.network.parameters(), device)
        self._weights.offload()

    @torch.no_grad()
    def score(self, batches: list[MicroBatch]) -> None:
        try:
            self._weights.reload()
            for batch in batches:
                self._ranks.check_for_stop()
                batch.teacher_logprobs, *_ = self.network(batch)
                with failing_together():
                    if not batch.teacher_logprobs.isfinite().all():
                        raise RolloutError(
                            "The teacher's log-probs are not finite. Check the weights in teacher.path, "
                            "and if model.dtype is float16, set it to bfloat16."
                        )
        finally:
            reshard(self.network)
            self.network.forget_copies()
            self._weights.offload()
