"""AdamW over a network's trainable parameters, with clipping and a guard against gradients that overflow."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from rollout.config import PolicyConfig, TrainerConfig
from rollout.training.failures import damaged, failing_together
from rollout.training.file_writer import FileWriter
from rollout.training.sharded_state import load_shards, write_shards
from rollout.training.tensor_files import read_into, whole, write_tensors

FIELDS = ("step", "exp_avg", "exp_avg_sq")
LOSS_SCALE_FILE = "loss_scale.json"
SMALLEST_LOSS_SCALE = 2.0**-20
UPDATES_PER_DOUBLING = 200
CRITIC_RATE_FACTOR = 5


@dataclass(frozen=True)
class LossScale:
    """float16 flushes small gradients to zero and overflows on large ones, so the loss is scaled to fit."""

    value: float = 2.0**16
    sound_updates: int = 0

    def after_overflow(self) -> "LossScale":
        return LossScale(self.value / 4)

    def after_sound_update(self) -> "LossScale":
        if self.sound_updates + 1 == UPDATES_PER_DOUBLING:
            return LossScale(self.value * 2)
        return LossScale(self.value, self.sound_updates + 1)


class Optimizer:
    def __init__(
        self, network: torch.nn.Module, config: TrainerConfig, dtype: torch.dtype, is_sharded: bool
    ) -> None:
        """Unless FSDP shards the network, every rank holds all of its trained parameters."""
        self._is_sharded = is_sharded
        self.parameters = {name: each for name, each in network.named_parameters() if each.requires_grad}
        self.loss_scale = LossScale() if dtype == torch.float16 else None
        self._max_norm = config.max_grad_norm
        self._adam = torch.optim.AdamW(
            self.parameters.values(),
            betas=(config.betas[0], config.betas[1]),
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )
        # Made now, so that the state is the same tensors from start to end, and a step can be undone.
        for parameter in self.parameters.values():
            self._adam.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def accumulate(self, loss: torch.Tensor) -> None:
        """`loss` is this rank's term of a sum, whereas FSDP averages gradients over ranks."""
        scale = self.loss_scale.value if self.loss_scale else 1.0
        (loss * (scale * (dist.get_world_size() if self._is_sharded else 1))).backward()

    def step(self, learning_rate: float, gradient_scale: float) -> dict[str, float] | None:
        """None if the update must be made again at a smaller loss scale."""
        if not self._is_sharded and dist.get_world_size() > 1:
            self._sum_over_ranks()
        if self.loss_scale:
            gradient_scale /= self.loss_scale.value
        for parameter in self.parameters.values() if gradient_scale != 1 else ():
            if parameter.grad is not None:
                parameter.grad.mul_(gradient_scale)
        norm = whole(torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._max_norm))
        if not norm.isfinite():
            if not self.loss_scale or self.loss_scale.value <= SMALLEST_LOSS_SCALE:
                raise FloatingPointError
            self.loss_scale = self.loss_scale.after_overflow()
            return None
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
        if not self.loss_scale:
            return {"grad_norm": norm.item()}
        self.loss_scale = self.loss_scale.after_sound_update()
        return {"grad_norm": norm.item(), "loss_scale": self.loss_scale.value}

    def weight_norm(self) -> torch.Tensor:
        return whole(torch.nn.utils.get_total_norm(self.parameters.values()))

    def drop_gradients(self) -> None:
        self._adam.zero_grad()

    def tensors(self) -> list[torch.Tensor]:
        """All that a step changes."""
        moments = [tensor for state in self._adam.state.values() for tensor in state.values()]
        return [*self.parameters.values(), *moments]

    def write(self, writer: FileWriter, folder: Path) -> None:
        if self._is_sharded:
            write_shards(writer, folder, self._named_state())
        else:  # every rank holds the same
            for field in FIELDS:
                tensors = self._field(field)
                write_tensors(writer, folder / f"{field}.safetensors", tensors.items(), tensors)
        with failing_together():
            if self.loss_scale and dist.get_rank() == 0:
                (folder / LOSS_SCALE_FILE).write_text(json.dumps(asdict(self.loss_scale)) + "\n")

    def load(self, folder: Path) -> None:
        if has_whole_tensors(folder):
            for field in FIELDS:
                read_into(folder / f"{field}.safetensors", self._field(field))
        else:
            load_shards(folder, self._named_state())
        if self.loss_scale:
            self.loss_scale = _read_loss_scale(folder / LOSS_SCALE_FILE)

    def _sum_over_ranks(self) -> None:
        parameters = list(self.parameters.values())
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
        total = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(total)
        for parameter, part in zip(
            parameters, total.split([each.numel() for each in parameters]), strict=True
        ):
            parameter.grad = part.view_as(parameter)

    def _field(self, field: str) -> dict[str, torch.Tensor]:
        return {name: self._adam.state[parameter][field] for name, parameter in self.parameters.items()}

    def _named_state(self) -> dict[str, torch.Tensor]:
        """The reader slices what it reads, so a step count is given as a view with one dimension."""
        return {
            f"{name}.{field}": tensor.view(1) if field == "step" else tensor
            for field in FIELDS
            for name, tensor in self._field(field).items()
        }


def learning_rates(config: PolicyConfig, steps_done: int, given: float | None) -> dict[str, float]:
    """The policy's and the critic's. A rate that is given takes the place of the schedule."""
    peak = config.peak_rate() if given is None else given
    factor = schedule_factor(config.trainer, steps_done, config.steps) if given is None else 1.0
    critic_peak = config.algorithm.critic_learning_rate
    critic_peak = CRITIC_RATE_FACTOR * peak if critic_peak is None else critic_peak
    return {"policy": float(peak) * factor, "critic": float(critic_peak) * factor}


def schedule_factor(config: TrainerConfig, steps_done: int, steps: int) -> float:
    """Of the peak rate, as in transformers' schedules. It has no state, so a resume cannot upset it."""
    if steps_done < config.warmup_steps:
        return steps_done / config.warmup_steps
    if not config.rate_falls:
        return 1.0
    progress = min(1, (steps_done - config.warmup_steps) / max(1, steps - config.warmup_steps))
    left = 1 - progress if config.lr_schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * left


def has_whole_tensors(optimizer_folder: Path) -> bool:
    """In files named for their field, as without FSDP and in format 1."""
    return (optimizer_folder / "step.safetensors").exists()


def _read_loss_scale(path: Path) -> LossScale:
    """A checkpoint of another dtype has none."""
    try:
        return LossScale(**json.loads(path.read_bytes())) if path.exists() else LossScale()
    except (OSError, TypeError, ValueError) as error:
        raise damaged(path, error) from error
