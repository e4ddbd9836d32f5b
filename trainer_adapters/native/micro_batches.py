"""Packs samples into micro-batches of a bounded number of tokens."""

from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence

from rollout.trainer import ScoredGroup
from trainer_adapters.native.grpo import group_advantages


@dataclass(frozen=True)
class Trajectory:
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    advantage: float

    @property
    def input_length(self) -> int:
        """The last token is only ever a target."""
        return len(self.prompt_ids) + len(self.token_ids) - 1


@dataclass
class MicroBatch:
    """`input_ids` is padded on the right, where causal attention ignores it. The rest is per target."""

    input_ids: torch.Tensor
    predicting: torch.Tensor
    """Indices into the flattened `input_ids`."""
    targets: torch.Tensor
    rollout_logprobs: torch.Tensor
    advantages: torch.Tensor
    sample_lengths: list[int]
    old_logprobs: torch.Tensor | None = None
    reference_logprobs: torch.Tensor | None = None

    def logprob_gaps(self) -> list[torch.Tensor]:
        """For each sample, how far each token's rollout log-prob is from the trainer's old one."""
        assert self.old_logprobs is not None
        gaps = (self.old_logprobs - self.rollout_logprobs).abs().cpu()
        return list(gaps.split(self.sample_lengths)) if self.sample_lengths else []


def trajectories_of(groups: list[ScoredGroup]) -> list[Trajectory]:
    return [
        Trajectory(group.prompt_ids, sample.token_ids, sample.logprobs, advantage)
        for group in groups
        for sample, advantage in zip(group.samples, group_advantages(group.rewards), strict=True)
    ]


def pack(trajectories: list[Trajectory], token_budget: int) -> list[list[Trajectory]]:
    """Neighbours in length go together, so that little of the budget is padding."""
    packs: list[list[Trajectory]] = []
    for trajectory in sorted(trajectories, key=lambda each: -each.input_length):
        if packs and (len(packs[-1]) + 1) * packs[-1][0].input_length <= token_budget:
            packs[-1].append(trajectory)
        else:
            packs.append([trajectory])
    return packs


def collate(trajectories: list[Trajectory], device: torch.device) -> MicroBatch:
    """With no trajectories: a batch with no targets, for a rank that must keep step with the others."""
    rows = [torch.tensor((each.prompt_ids + each.token_ids)[:-1]) for each in trajectories]
    input_ids = pad_sequence(rows or [torch.zeros(1, dtype=torch.long)], batch_first=True)
    predicting = [
        row * input_ids.shape[1] + position
        for row, each in enumerate(trajectories)
        for position in range(len(each.prompt_ids) - 1, each.input_length)
    ]
    targets = [token for each in trajectories for token in each.token_ids]
    logprobs = [logprob for each in trajectories for logprob in each.logprobs]
    advantages = [each.advantage for each in trajectories for _ in each.token_ids]
    return MicroBatch(
        input_ids=input_ids.to(device),
        predicting=torch.tensor(predicting, dtype=torch.long, device=device),
        targets=torch.tensor(targets, dtype=torch.long, device=device),
        rollout_logprobs=torch.tensor(logprobs, dtype=torch.float32, device=device),
        advantages=torch.tensor(advantages, dtype=torch.float32, device=device),
        sample_lengths=[len(each.token_ids) for each in trajectories],
    )
