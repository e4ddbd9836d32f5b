"""Packs samples into micro-batches: one row of tokens each, with no padding."""

from dataclasses import dataclass

import torch

from rollout.trainer import ScoredGroup
from rollout.types import OBSERVED, Sample
from trainer_adapters.native.advantages import group_advantages
from trainer_adapters.native.attention import Packing

PROBE_TOKENS = 32


@dataclass(frozen=True)
class Trajectory:
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    reward: float
    advantage: float
    ages: dict[int, int]
    """For the place of each token that the model drew, how many updates ago that was."""

    @property
    def input_length(self) -> int:
        """The last token is only ever a target."""
        return len(self.prompt_ids) + len(self.token_ids) - 1


@dataclass
class MicroBatch:
    input_ids: torch.Tensor
    positions: torch.Tensor
    packing: Packing
    sample_lengths: list[int]
    rewards: list[float]
    # The rest have one entry for each target.
    predicting: torch.Tensor
    """Indices into `input_ids`."""
    targets: torch.Tensor
    rollout_logprobs: torch.Tensor
    advantages: torch.Tensor
    ages: torch.Tensor
    old_logprobs: torch.Tensor | None = None
    reference_logprobs: torch.Tensor | None = None
    old_values: torch.Tensor | None = None
    returns: torch.Tensor | None = None

    def by_sample(self, values: torch.Tensor) -> list[torch.Tensor]:
        return list(values.cpu().split(self.sample_lengths)) if self.sample_lengths else []


def trajectories_of(groups: list[ScoredGroup], standardise: bool) -> list[Trajectory]:
    return [
        Trajectory(
            group.prompt_ids, sample.token_ids, sample.logprobs, reward, advantage, _ages(sample, group)
        )
        for group in groups
        for sample, reward, advantage in zip(
            group.samples, group.rewards, group_advantages(group.rewards, standardise), strict=True
        )
    ]


def short_probe(groups: list[ScoredGroup], device: torch.device) -> MicroBatch:
    """The start of one prompt and a token after it: enough to see that a network still works."""
    trajectories = [
        Trajectory(group.prompt_ids[:PROBE_TOKENS], group.prompt_ids[:1], [0.0], 0.0, 0.0, {0: 0})
        for group in groups[:1]
    ]
    return collate(trajectories, device)


def _ages(sample: Sample, group: ScoredGroup) -> dict[int, int]:
    versions = zip(range(len(sample.token_ids)), sample.weight_versions, strict=True)
    return {place: group.weight_version - version for place, version in versions if version != OBSERVED}


def pack(trajectories: list[Trajectory], token_budget: int) -> list[list[Trajectory]]:
    """In order, so that a prompt's samples stay together. Each counts whole, as its keys do."""
    packs: list[list[Trajectory]] = []
    room = 0
    for trajectory in trajectories:
        if trajectory.input_length > room:
            packs.append([])
            room = token_budget
        packs[-1].append(trajectory)
        room -= trajectory.input_length
    return packs


def collate(trajectories: list[Trajectory], device: torch.device) -> MicroBatch:
    """With no trajectories: a batch with no targets, for a rank that must keep step with the others."""
    input_ids: list[int] = [] if trajectories else [0]
    positions = list(input_ids)
    runs = [] if trajectories else [(range(0), range(1))]
    predicting: list[int] = []
    prompt, prompt_places = None, range(0)
    for each in trajectories:
        first = len(input_ids)
        if each.prompt_ids != prompt:
            prompt = each.prompt_ids
            prompt_places = range(len(input_ids), len(input_ids) + len(prompt))
            input_ids += prompt
            positions += range(len(prompt))
        own_places = range(len(input_ids), len(input_ids) + len(each.token_ids) - 1)
        input_ids += each.token_ids[:-1]
        positions += range(len(prompt_places), each.input_length)
        if run := range(first, len(input_ids)):
            runs.append((prompt_places if first > prompt_places.start else range(0), run))
        predicting += [own_places[place - 1] if place else prompt_places[-1] for place in each.ages]

    def integers(values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    def floats(values: list[float]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=device)

    return MicroBatch(
        input_ids=integers(input_ids),
        positions=integers(positions),
        packing=Packing(runs, device),
        sample_lengths=[len(each.ages) for each in trajectories],
        rewards=[each.reward for each in trajectories],
        predicting=integers(predicting),
        targets=integers([each.token_ids[place] for each in trajectories for place in each.ages]),
        rollout_logprobs=floats([each.logprobs[place] for each in trajectories for place in each.ages]),
        advantages=floats([each.advantage for each in trajectories for _ in each.ages]),
        ages=integers([age for each in trajectories for age in each.ages.values()]),
    )
