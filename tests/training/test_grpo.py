import math

import pytest
import torch

from rollout.config import AlgorithmConfig
from trainer_adapters.native import logprobs
from trainer_adapters.native.grpo import group_advantages, token_losses
from trainer_adapters.native.micro_batches import Trajectory, collate, pack


def loss_and_slope(now, old, advantage, rollout=None, reference=None, **changes):
    """For one token, given as probabilities."""
    settings = {"clip_low": 0.2, "clip_high": 0.3, "kl_coef": 0.0, "importance_cap": 2.0} | changes
    logprob = torch.tensor([now]).log().requires_grad_()
    losses, _ = token_losses(
        AlgorithmConfig(name="grpo", updates_per_step=1, **settings),
        logprob,
        old=torch.tensor([old]).log(),
        rollout=torch.tensor([rollout or old]).log(),
        reference=torch.tensor([reference]).log() if reference else None,
        advantages=torch.tensor([advantage]),
    )
    losses.backward()
    return pytest.approx((losses.item(), logprob.grad.item()), abs=1e-6)


def test_advantages_are_standardised_within_the_group():
    assert group_advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert group_advantages([0.1] * 3) == [0, 0, 0]
    assert group_advantages([1.0]) == [0]


def test_the_clip_stops_only_moves_that_have_gone_far_enough():
    assert loss_and_slope(0.11, 0.1, 2.0) == (-2.2, -2.2)
    assert loss_and_slope(0.15, 0.1, 2.0) == (-2.6, 0)
    assert loss_and_slope(0.15, 0.1, -2.0) == (3.0, 3.0)
    assert loss_and_slope(0.05, 0.1, -2.0) == (1.6, 0)
    assert loss_and_slope(0.05, 0.1, 2.0) == (-1.0, -1.0)


def test_importance_correction_is_truncated():
    assert loss_and_slope(0.3, 0.3, 1.0, rollout=0.2) == (-1.5, -1.5)
    assert loss_and_slope(0.3, 0.3, 1.0, rollout=0.05) == (-2.0, -2.0)
    assert loss_and_slope(0.3, 0.3, 1.0, rollout=0.05, importance_cap=None) == (-1.0, -1.0)


def test_kl_pulls_towards_the_reference():
    assert loss_and_slope(0.1, 0.1, 0.0, reference=0.2, kl_coef=0.5) == (0.5 * (1 - math.log(2)), -0.5)


def test_sliced_logprobs_and_their_gradients_equal_autograd(monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_PER_SLICE", 3 * 50)
    torch.manual_seed(0)
    inputs = torch.randn(10, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    targets, upstream = torch.randint(50, [10]), torch.randn(10)
    ours = logprobs.TargetLogprobs.apply(*inputs, targets, 0.7)
    plain = (inputs[0] @ inputs[1].T / 0.7).log_softmax(-1)[range(10), targets]
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs, upstream), torch.autograd.grad(plain, inputs, upstream)
    )


def test_micro_batches_keep_to_the_budget_with_padding_counted():
    trajectories = [Trajectory([1], [2] * length, [0.0] * length, 0.0) for length in (3, 50, 10, 9, 4, 8)]
    assert [[each.input_length for each in batch] for batch in pack(trajectories, 24)] == [
        [50],
        [10, 9],
        [8, 4, 3],
    ]


def test_each_target_is_predicted_from_the_token_before_it():
    batch = collate([Trajectory([1, 2], [3, 4], [-1, -2], 0.5), Trajectory([5], [6], [-3], -1)], "cpu")
    assert batch.input_ids.flatten()[batch.predicting].tolist() == [2, 3, 5]
    assert batch.targets.tolist() == [3, 4, 6]
    assert batch.rollout_logprobs.tolist() == [-1, -2, -3]
    assert batch.advantages.tolist() == [0.5, 0.5, -1]
