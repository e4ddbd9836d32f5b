"""AdamW over a network's trainable parameters, with clipping and a guard against gradients that overflow."""

from pathlib import Path

import torch
import torch.distributed as dist

from rollout.config import TrainerConfig
from rollout.errors import RolloutError
from trainer_adapters.native.tensor_files import read_tensors, shard_like, whole, write_tensors

# float16 flushes small gradients to zero, so its loss is scaled up for the backward pass.
FLOAT16_LOSS_SCALE = 256.0
FIELDS = ("step", "exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(
        self, network: torch.nn.Module, config: TrainerConfig, learning_rate: float, dtype: torch.dtype
    ) -> None:
        self.parameters = {name: each for name, each in network.named_parameters() if each.requires_grad}
        self._adam = torch.optim.AdamW(
            self.parameters.values(), lr=learning_rate, weight_decay=config.weight_decay, fused=True
        )
        self._max_norm = config.max_grad_norm
        self._loss_scale = FLOAT16_LOSS_SCALE if dtype == torch.float16 else 1.0

    def accumulate(self, loss: torch.Tensor) -> None:
        """`loss` is this rank's term of a sum, whereas FSDP averages gradients over ranks."""
        (loss * (self._loss_scale * dist.get_world_size())).backward()

    def step(self) -> float:
        """Returns the gradient's norm."""
        if self._loss_scale != 1:
            for parameter in self.parameters.values():
                if parameter.grad is not None:
                    parameter.grad.div_(self._loss_scale)
        norm = whole(torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._max_norm))
        if not norm.isfinite():
            raise RolloutError(
                "The gradient is not finite, so the update was not applied. "
                "Lower trainer.learning_rate, or use bfloat16 in place of float16."
            )
        self._adam.step()
        self.drop_gradients()
        return norm.item()

    def drop_gradients(self) -> None:
        self._adam.zero_grad()

    def state(self) -> list[torch.Tensor]:
        return [value for each in self._adam.state.values() for value in each.values()]

    def save(self, folder: Path) -> None:
        for field in FIELDS:
            values = ((name, self._adam.state[each][field]) for name, each in self.parameters.items())
            write_tensors(folder / f"{field}.safetensors", values)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        for field in FIELDS:
            for name, tensor in read_tensors(folder / f"{field}.safetensors", self.parameters):
                owner = self.parameters[name]
                self._adam.state[owner][field] = (
                    tensor.to(owner.device, copy=True) if field == "step" else shard_like(owner, tensor)
                )
