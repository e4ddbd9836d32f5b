"""What a loss and an advantage are given. The built-in ones get the same as a user's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rollout.config import AlgorithmConfig

LARGEST_LOG_RATIO = 20.0  # veRL's bound. Without it one outlier token can overflow.
Metrics = Mapping[str, torch.Tensor | float]
"""Each is one number, or one for each token or sample, and is logged as its mean over the step."""


@dataclass(frozen=True)
class AdvantageInputs:
    """All of a step's samples. Each tensor has one entry for each, and a prompt's samples are adjacent."""

    rewards: torch.Tensor
    """The weighted total, after the overlong penalty."""
    named_rewards: Mapping[str, torch.Tensor]
    """Each reward before its weight. NaN where it gave no value."""
    lengths: torch.Tensor
    """How many tokens the model drew."""
    truncated: torch.Tensor
    group_sizes: list[int]
    step: int
    config: AlgorithmConfig
    rows: Sequence[Mapping[str, Any]] = ()
    """For each sample, its row of the data, with every column."""
    texts: Sequence[str] = ()
    """For each sample, the reply. Of several turns it is the last."""

    def group_size(self) -> torch.Tensor:
        sizes = torch.tensor(self.group_sizes)
        return sizes.repeat_interleave(sizes)

    def group_mean(self, values: torch.Tensor) -> torch.Tensor:
        """For each sample, the mean of its prompt's values. Equal values give exactly that value."""
        means = [
            (group[0] + (group - group[0]).mean()).expand_as(group)
            for group in values.double().split(self.group_sizes)
        ]
        return torch.cat(means)

    def group_std(self, values: torch.Tensor) -> torch.Tensor:
        """With Bessel's correction, and 0 for a lone sample."""
        size = self.group_size().double()
        squares = self.group_mean((values - self.group_mean(values)) ** 2)
        return (squares * size / (size - 1).clamp(min=1)).sqrt()


@dataclass(frozen=True)
class LossInputs:
    """Some whole samples, end to end. Each tensor has one entry for each token that the model drew."""

    logprobs: torch.Tensor
    """Under the present weights. It has a gradient."""
    entropies: torch.Tensor
    """Of the distribution that the token was drawn from. It has a gradient too."""
    old_logprobs: torch.Tensor
    """The trainer's, before this step's first update."""
    rollout_logprobs: torch.Tensor
    """The engine's, when it drew the token."""
    reference_logprobs: torch.Tensor | None
    teacher_logprobs: torch.Tensor | None
    advantages: torch.Tensor
    sample_lengths: list[int]
    """An episode is one sample, however many sequences it has."""
    step: int
    config: AlgorithmConfig

    def ratios(self, against: torch.Tensor | None = None) -> torch.Tensor:
        """Of the present probabilities to the old ones, by token or by sample as `algorithm.ratio` says."""
        log_ratios = self.logprobs - (self.old_logprobs if against is None else against)
        if self.config.ratio == "sample":
            log_ratios = self.sample_mean(log_ratios)
        return log_ratios.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).exp()

    def sample_sum(self, values: torch.Tensor) -> torch.Tensor:
        """For each token, the sum of its sample's values."""
        return torch.cat([sample.sum().expand_as(sample) for sample in values.split(self.sample_lengths)])

    def sample_mean(self, values: torch.Tensor) -> torch.Tensor:
        return torch.cat([sample.mean().expand_as(sample) for sample in values.split(self.sample_lengths)])
