"""Runs our loss and advantage functions on given numbers."""

from dataclasses import dataclass, field, replace
from functools import cache

import torch

from rollout import LossInputs, TokenSequence
from rollout.cli.settings import load_config
from rollout.config import PolicyConfig, TrainConfig, from_settings
from rollout.controller.planning import group_advantages
from rollout.episodes.episode import Score
from rollout.policy.accumulation import Accumulation, Call
from rollout.training.algorithm.hooks import Hook
from rollout.training.algorithm.objective import token_losses


@cache
def _preset(name):
    return load_config("train", TrainConfig, [f"algorithm={name}"]).algorithm


def algorithm(name, **changes):
    return replace(_preset(name), **changes)


@dataclass(frozen=True)
class ScoredSample:
    """What planning reads of an episode."""

    sequences: list
    score: Score
    max_tokens: int
    ending: str = "finished"
    row: dict = field(default_factory=dict)
    text: str = ""

    @classmethod
    def of(cls, sequence, reward, verdicts=None):
        return cls([sequence], Score(reward, verdicts or {}), sequence.target_count)

    def with_score(self, score):
        return replace(self, score=score)

    reward = property(lambda self: self.score.reward)
    drawn_count = property(lambda self: self.sequences[0].target_count)
    is_truncated = property(lambda self: self.ending == "length")
    spare_tokens = property(lambda self: self.max_tokens - self.drawn_count)


def scored(reward, length=1, verdicts=None, **fields):
    sequence = TokenSequence([1] * (length + 1), [False] + [True] * length)
    return replace(ScoredSample.of(sequence, reward, verdicts), **fields)


def advantages_of(config, *groups):
    advantages, _ = group_advantages([[*map(scored, rewards)] for rewards in groups], config, step=1)
    return [advantage for group in advantages for advantage in group]


def loss_inputs(config, logprobs, old, advantages, lengths, **given):
    rest = {
        "entropies": torch.zeros_like(logprobs, requires_grad=True),
        "rollout_logprobs": old,
        "reference_logprobs": None,
        "teacher_logprobs": None,
    }
    return LossInputs(
        logprobs=logprobs,
        old_logprobs=old,
        advantages=advantages,
        sample_lengths=lengths,
        step=1,
        config=config,
        **rest | given,
    )


def update_loss(inputs, max_tokens=10):
    """As if these were all the samples of an update."""
    config, lengths = inputs.config, inputs.sample_lengths
    losses, _ = token_losses(Hook("loss", config), inputs)
    settings = {"algorithm.average": config.average, "sampling.max_tokens": max_tokens}
    scales = []
    accumulation = Accumulation(from_settings(PolicyConfig, settings), lambda _, own, __: scales.extend(own))
    accumulation.add(Call([scored(0, length).sequences[0] for length in lengths], None))
    return (losses * torch.tensor(scales).repeat_interleave(torch.tensor(lengths))).sum()


class Padded:
    """Two prompts' samples, far from the old policy, both as other trainers hold them and as we do."""

    def __init__(self):
        random = torch.Generator().manual_seed(0)
        self.lengths = [7, 1, 10, 4, 9, 10, 2, 6]
        self.mask = torch.arange(10) < torch.tensor(self.lengths)[:, None]
        self.rewards = torch.rand(8, generator=random)
        self.old = torch.rand(8, 10, generator=random).mul(0.85).add(0.1).log()
        self.rollout = self.old - torch.randn(8, 10, generator=random).mul(0.4).clamp(min=-0.04)
        moved = self.old + torch.randn(8, 10, generator=random) * 0.4
        self.logprobs = moved.clamp(max=-0.01).requires_grad_()
        self.reference = self.old + torch.randn(8, 10, generator=random) * 0.3
        self.entropies = self.logprobs.square()

    def advantages(self, config):
        return torch.tensor(advantages_of(config, *self.rewards.view(2, 4).tolist()))

    def our_loss(self, config, with_rollout=False):
        mask = self.mask
        inputs = loss_inputs(
            config,
            self.logprobs[mask],
            self.old[mask],
            self.advantages(config)[:, None].expand(8, 10)[mask],
            self.lengths,
            entropies=self.entropies[mask],
            rollout_logprobs=(self.rollout if with_rollout else self.old)[mask],
            reference_logprobs=self.reference[mask] if config.kl_coef else None,
        )
        return update_loss(inputs)

    def slopes(self, loss):
        [slopes] = torch.autograd.grad(loss, self.logprobs, retain_graph=True)
        assert slopes.abs().sum() > 0
        return slopes
