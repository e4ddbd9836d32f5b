"""Each piece of each loss, against values worked out from its paper's formula."""

import math
from dataclasses import replace

import pytest
import torch

from rollout.algorithm import group_advantages
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.trajectory import Score, Trajectory
from rollout.types import OBSERVED, Sample
from trainer_adapters.native import logprobs
from trainer_adapters.native.advantages import generalised_advantages
from trainer_adapters.native.losses import policy_losses, token_weights, value_losses
from trainer_adapters.native.micro_batches import collate, input_length, pack


def algorithm(name, **changes):
    return replace(load_config("train", TrainConfig, [f"algorithm={name}"]).algorithm, **changes)


def loss_and_slope(now, old, advantage, rollout=None, reference=None, name="grpo", **changes):
    """For one token, given as probabilities."""
    logprob = torch.tensor([now]).log().requires_grad_()
    losses, _ = policy_losses(
        algorithm(name, **changes),
        logprob,
        old=torch.tensor([old]).log(),
        rollout=torch.tensor([rollout or old]).log(),
        reference=torch.tensor([reference]).log() if reference else None,
        advantages=torch.tensor([advantage]),
        sample_lengths=[1],
    )
    losses.backward()
    return pytest.approx((losses.item(), logprob.grad.item()), abs=1e-6)


def loss_of_two_samples(config, ratios, rewards=(1.0, 0.0)):
    """The first has two tokens and the second one. Returns the loss, and its slope by each log-prob."""
    log_ratios, zeros = torch.tensor(ratios, dtype=torch.float64).log().requires_grad_(), torch.zeros(3)
    first, second = group_advantages(list(rewards), config.advantage == "standardised")
    given = {"old": zeros, "rollout": zeros, "reference": None, "sample_lengths": [2, 1]}
    losses, _ = policy_losses(config, log_ratios, advantages=torch.tensor([first, first, second]), **given)
    loss = (losses * token_weights(config.average, [2, 1], all_tokens=3, all_samples=2, max_tokens=10)).sum()
    loss.backward()
    return pytest.approx([loss.item(), *log_ratios.grad.tolist()], abs=2e-6)


A = math.sqrt(0.5)  # the standardised advantage of rewards 1 and 0


def test_grpo_as_in_its_paper_averages_within_each_sample():
    loss = -((1.1 + 1.2) * A / 2 - 0.9 * A) / 2
    expected = [loss, -1.1 * A / 4, 0, 0.9 * A / 2]
    assert loss_of_two_samples(algorithm("grpo", average="samples"), [1.1, 1.25, 0.9]) == expected


def test_dapo_averages_over_tokens_and_clips_higher_above():
    assert loss_of_two_samples(algorithm("dapo"), [1.25, 1.5, 0.75]) == [
        -(1.25 + 1.28 - 0.8) * A / 3,
        *(-1.25 * A / 3, 0, 0),
    ]


def test_dr_grpo_divides_by_neither_spread_nor_length():
    assert loss_of_two_samples(algorithm("dr_grpo"), [1.1, 1.25, 0.9], rewards=(6, 2)) == [
        -(1.1 + 1.2 - 0.9) * 2 / 20,
        *(-1.1 * 2 / 20, 0, 0.9 * 2 / 20),
    ]


def test_gspo_clips_the_whole_sample_by_its_mean_ratio():
    gspo = algorithm("gspo")
    inside = loss_of_two_samples(gspo, [2 * 1.0002, 1.0002 / 2, 0.5])
    assert inside == [-(1.0002 - 0.9997) * A / 2, -1.0002 * A / 4, -1.0002 * A / 4, 0]
    assert loss_of_two_samples(gspo, [1.21, 1, 1.5]) == [-(1.0004 - 1.5) * A / 2, 0, 0, 1.5 * A / 2]


def test_gae_sums_discounted_errors():
    errors = [0.9 * 0.5 - 0.2, 0.9 * 0.4 - 0.5, 1 - 0.4]
    expected = [errors[0] + 0.72 * errors[1] + 0.72**2 * errors[2], errors[1] + 0.72 * errors[2], errors[2]]
    assert generalised_advantages([0.2, 0.5, 0.4], 1.0, 0.9, 0.8) == pytest.approx(expected)
    assert generalised_advantages([0.2, 0.5, 0.4], 1.0, 1, 1) == pytest.approx([0.8, 0.5, 0.6])


@pytest.mark.parametrize(
    ("value", "clip", "loss", "slope"),
    [(0.1, 0.2, 0.405, -0.9), (0.5, 0.2, 0.32, 0), (-0.5, 0.2, 1.125, -1.5), (0.5, None, 0.125, -0.5)],
)
def test_the_value_loss_is_the_worse_of_clipped_and_plain(value, clip, loss, slope):
    values = torch.tensor([value], requires_grad=True)
    losses, _ = value_losses(values, old=torch.zeros(1), returns=torch.ones(1), clip=clip)
    losses.backward()
    assert (losses.item(), values.grad.item()) == pytest.approx((loss, slope))


def test_advantages_are_standardised_within_the_group():
    assert group_advantages([1, 0, 0, 0], True) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert group_advantages([0.1] * 3, True) == [0, 0, 0]
    assert group_advantages([1.0], True) == [0]


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_the_clip_stops_only_moves_that_have_gone_far_enough(name):
    assert loss_and_slope(0.11, 0.1, 2.0, name=name) == (-2.2, -2.2)
    assert loss_and_slope(0.15, 0.1, 2.0, name=name) == (-2.4, 0)
    assert loss_and_slope(0.15, 0.1, -2.0, name=name) == (3.0, 3.0)
    assert loss_and_slope(0.05, 0.1, -2.0, name=name) == (1.6, 0)
    assert loss_and_slope(0.05, 0.1, 2.0, name=name) == (-1.0, -1.0)


def test_importance_correction_is_truncated():
    assert loss_and_slope(0.3, 0.3, 1.0, rollout=0.2) == (-1.5, -1.5)
    assert loss_and_slope(0.3, 0.3, 1.0, rollout=0.05) == (-2.0, -2.0)
    assert loss_and_slope(0.3, 0.3, 1.0, rollout=0.05, importance_cap=None) == (-1.0, -1.0)


def test_kl_pulls_towards_the_reference():
    assert loss_and_slope(0.1, 0.1, 0.0, reference=0.2, kl_coef=0.5) == (0.5 * (1 - math.log(2)), -0.5)


@pytest.mark.parametrize(("now", "reference"), [(1e-44, 0.9), (1e-4, 0.9), (0.9, 1e-30)])
def test_one_outlier_token_cannot_make_the_kl_large(now, reference):
    assert loss_and_slope(now, now, 0.0, reference=reference, kl_coef=0.1) == (1.0, 0)


def test_a_ratio_that_would_overflow_leaves_the_loss_finite():
    assert loss_and_slope(0.9, 1e-44, 0.0) == (0, 0)


def test_sliced_logprobs_and_their_gradients_equal_autograd(monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_PER_SLICE", 3 * 50)
    torch.manual_seed(0)
    inputs = torch.randn(10, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    targets, upstream = torch.randint(50, [10]), torch.randn(10)
    ours, entropies = logprobs.TargetLogprobs.apply(*inputs, targets, 0.7)
    distribution = torch.distributions.Categorical(logits=inputs[0] @ inputs[1].T / 0.7)
    plain = distribution.log_prob(targets)
    torch.testing.assert_close((ours, entropies), (plain, distribution.entropy()))
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs, upstream), torch.autograd.grad(plain, inputs, upstream)
    )


def trajectory(prompt_ids, token_ids, versions=None):
    sample = Sample(token_ids, [0.0] * len(token_ids), versions or [0] * len(token_ids), "", "stop")
    return Trajectory.of_sample(prompt_ids, sample, score=Score(0.0, {}))


def test_observations_are_inputs_and_never_targets():
    batch = collate([trajectory([1, 2], [3, 4, 5, 6], [0, OBSERVED, OBSERVED, 0])], 0, "cpu")
    assert batch.input_ids.tolist() == [1, 2, 3, 4, 5]
    assert (batch.input_ids[batch.predicting].tolist(), batch.targets.tolist()) == ([2, 5], [3, 6])


def test_micro_batches_keep_to_the_budget():
    trajectories = [trajectory([1], [2] * length) for length in (3, 50, 10, 9, 5, 8)]
    lengths = [[input_length(each) for each in batch] for batch in pack(trajectories, 24)]
    assert lengths == [[3], [50], [10, 9, 5], [8]]


def test_a_micro_batch_has_no_padding_and_each_prompt_once():
    samples = [([1, 2], [3, 4]), ([1, 2], [7, 8, 9]), ([5], [6])]
    batch = collate([trajectory(*each) for each in samples], 0, "cpu")
    assert batch.input_ids.tolist() == [1, 2, 3, 7, 8, 5]
    assert batch.positions.tolist() == [0, 1, 2, 2, 3, 0]
    assert batch.input_ids[batch.predicting].tolist() == [2, 3, 2, 7, 8, 5]
    assert batch.targets.tolist() == [3, 4, 7, 8, 9, 6]
