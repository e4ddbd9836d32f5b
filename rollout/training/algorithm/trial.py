"""Tries the loss and the advantage on made-up values, so that a mistake shows before any model loads."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rollout.config import TrainConfig
from rollout.errors import RolloutError
from rollout.training.algorithm.hooks import Hook, require_options_taken
from rollout.training.algorithm.inputs import AdvantageInputs, LossInputs

Rows = Sequence[Mapping[str, Any]]


def try_hooks(
    loss: Hook, advantage: Hook, config: TrainConfig, reward_names: Sequence[str], rows: Rows = ({}, {})
) -> None:
    """`rows` are two of the data's."""
    require_options_taken(config.algorithm, loss, advantage)
    try:
        advantage(_made_up_samples(config, reward_names, rows))
    except RolloutError as error:
        error.add_note("This was a trial on made-up rewards, which are all equal for one of two prompts.")
        raise
    try:
        loss(_made_up_tokens(config))
    except RolloutError as error:
        if not loss.is_built_in:
            error.add_note("This was a trial on the CPU, with made-up samples of 3 and 2 tokens.")
        raise


def _made_up_samples(config: TrainConfig, reward_names: Sequence[str], rows: Rows) -> AdvantageInputs:
    size = config.sampling.n
    rewards = torch.cat([torch.arange(size) % 2, torch.ones(size)]).double()
    return AdvantageInputs(
        rewards=rewards,
        named_rewards={name: rewards.clone() for name in reward_names},
        lengths=torch.arange(2 * size) + 1,
        truncated=torch.arange(2 * size) == size - 1,
        group_sizes=[size, size],
        rows=[dict(row) for row in rows for _ in range(size)],
        texts=[f"The answer is {number}." for number in range(2 * size)],
        step=1,
        config=config.algorithm,
    )


def _made_up_tokens(config: TrainConfig) -> LossInputs:
    """As in a step's first update, the log-probs still equal the old ones."""
    logprobs = torch.tensor([-0.1, -2.0, -0.7, -4.0, -0.01])
    return LossInputs(
        logprobs=logprobs.clone().requires_grad_(),
        entropies=(0.1 - logprobs).requires_grad_(),
        old_logprobs=logprobs,
        rollout_logprobs=logprobs * 1.01,
        reference_logprobs=logprobs * 1.1 if config.algorithm.has_reference else None,
        teacher_logprobs=logprobs * 0.9 if config.teacher.path else None,
        advantages=torch.tensor([1.0, 1.0, 1.0, -1.0, -1.0]),
        sample_lengths=[3, 2],
        step=1,
        config=config.algorithm,
    )
