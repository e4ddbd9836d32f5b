"""PPO's critic: it sets each token's advantage, and then learns from the same batch."""

from pathlib import Path

import torch
from torch.distributed.device_mesh import DeviceMesh

from rollout.config import TrainConfig
from rollout.engine.sizing import choose_dtype
from rollout.training.algorithm.advantages import STD_EPSILON
from rollout.training.gae import generalised_advantages
from rollout.training.micro_batches import MicroBatch
from rollout.training.networks import load_critic
from rollout.training.optimizer import Optimizer, is_format_1
from rollout.training.ranks import Ranks
from rollout.training.sharded_state import load_shards, save_shards
from rollout.training.tensor_files import read_into
from rollout.training.updates import Diagnostics, Update, run_updates

DEFAULT_LEARNING_RATE_FACTOR = 5


class CriticTrainer:
    def __init__(self, source: Path, config: TrainConfig, mesh: DeviceMesh, ranks: Ranks) -> None:
        self._algorithm = config.algorithm
        self._ranks = ranks
        self.network = load_critic(source, config, mesh)
        rate = config.algorithm.critic_learning_rate
        if rate is None:
            rate = DEFAULT_LEARNING_RATE_FACTOR * config.trainer.peak_rate
        dtype = choose_dtype(config.model.dtype, mesh.device_type)
        self.optimizer = Optimizer(self.network, config.trainer, rate, dtype, self.network.forget_copies)

    @torch.no_grad()
    def set_advantages(self, batches: list[MicroBatch]) -> dict[str, float]:
        """They are standardised over every token of the step."""
        gamma, decay = self._algorithm.gamma, self._algorithm.gae_lambda
        values, raw, returns = [], [], []
        for batch in batches:
            self._ranks.check_for_stop()
            batch.old_values = old = self.network(batch)
            pairs = zip(batch.by_sample(old), batch.rewards, strict=True)
            estimates = [
                generalised_advantages(each.tolist(), reward, gamma, decay) for each, reward in pairs
            ]
            advantages = old.new_tensor([value for each in estimates for value in each])
            batch.returns = old + advantages
            values.append(old)
            raw.append(advantages)
            returns.append(batch.returns)
        mean, variance = self._ranks.mean(raw), self._ranks.variance(raw)
        for batch, advantages in zip(batches, raw, strict=True):
            batch.advantages = (advantages - mean) / (variance**0.5 + STD_EPSILON)
        metrics = {"critic/value_mean": self._ranks.mean(values)}
        if (variance_of_returns := self._ranks.variance(returns)) > STD_EPSILON**2:
            metrics["critic/explained_variance"] = 1 - variance / variance_of_returns
        return metrics

    def train(self, updates: list[Update]) -> dict[str, float]:
        return run_updates("critic", updates, self._losses, self.optimizer, self._ranks)

    def save(self, folder: Path) -> None:
        save_shards(folder, self.optimizer.parameters)
        self.optimizer.save(folder / "optimizer")

    def load(self, folder: Path) -> None:
        if is_format_1(folder / "optimizer"):
            read_into(folder / "weights.safetensors", self.optimizer.parameters)
        else:
            load_shards(folder, self.optimizer.parameters)
        self.optimizer.load(folder / "optimizer")

    def _losses(self, batch: MicroBatch) -> tuple[torch.Tensor, Diagnostics]:
        assert batch.old_values is not None and batch.returns is not None
        clip = self._algorithm.value_clip
        return value_losses(self.network(batch), old=batch.old_values, returns=batch.returns, clip=clip)


def value_losses(
    values: torch.Tensor, *, old: torch.Tensor, returns: torch.Tensor, clip: float | None
) -> tuple[torch.Tensor, Diagnostics]:
    plain = (values - returns) ** 2
    clipped = plain if clip is None else (values.clamp(old - clip, old + clip) - returns) ** 2
    return 0.5 * torch.maximum(plain, clipped), {"critic/clip_fraction": clipped > plain}
