"""Each piece of each loss, against values worked out from its paper's formula."""

import math
import weakref
from types import SimpleNamespace

import pytest
import torch

from rollout import TokenSequence
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.planning import distinct_rewards, plan_step
from rollout.episodes.episode import Verdict
from rollout.training import head
from rollout.training.algorithm.advantages import generalised_advantages
from rollout.training.algorithm.losses import value_losses
from rollout.training.micro_batches import collate, pack
from tests.training.formulas import advantages_of, algorithm, loss_inputs, scored, update_loss


def loss_and_slope(now, old, advantage, rollout=None, reference=None, teacher=None, name="grpo", **changes):
    """For one token, given as probabilities."""
    logprob = torch.tensor([now]).log().requires_grad_()
    inputs = loss_inputs(
        algorithm(name, **changes),
        logprob,
        torch.tensor([old]).log(),
        torch.tensor([advantage]),
        [1],
        rollout_logprobs=torch.tensor([rollout or old]).log(),
        reference_logprobs=torch.tensor([reference]).log() if reference else None,
        teacher_logprobs=torch.tensor([teacher]).log() if teacher else None,
    )
    loss = update_loss(inputs)
    loss.backward()
    return pytest.approx((loss.item(), logprob.grad.item()), abs=1e-6)


def loss_of_two_samples(config, ratios, rewards=(1.0, 0.0), importance=(1, 1, 1)):
    """The first has two tokens and the second one. Returns the loss, and its slope by each log-prob."""
    log_ratios = torch.tensor(ratios, dtype=torch.float64).log().requires_grad_()
    first, second = advantages_of(config, rewards)
    advantages, rollout = torch.tensor([first, first, second]), -torch.tensor(importance).log()
    loss = update_loss(
        loss_inputs(config, log_ratios, torch.zeros(3), advantages, [2, 1], rollout_logprobs=rollout)
    )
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
    grpo = algorithm("grpo")
    assert advantages_of(grpo, [1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert advantages_of(grpo, [0.1] * 3, [1.0], [0.7] * 7) == [0] * 11


def test_rloo_takes_the_mean_of_the_others_as_its_baseline_and_sums_over_a_sample():
    rloo = algorithm("rloo")
    assert advantages_of(rloo, [1, 2, 6], [5]) == pytest.approx([1 - 4, 2 - 3.5, 6 - 1.5, 0])
    assert loss_of_two_samples(rloo, [1, 1, 1], rewards=(3, 1)) == [-(2 * 2 - 2) / 2, -1, -1, 1]


def test_cispo_bounds_a_tokens_weight_and_keeps_its_gradient():
    assert loss_and_slope(0.15, 0.1, 1.0, name="cispo") == (-1.5 * math.log(0.15), -1.5)
    assert loss_and_slope(0.8, 0.1, 1.0, name="cispo") == (-5 * math.log(0.8), -5)
    assert loss_and_slope(0.01, 0.1, -1.0, name="cispo") == (0.1 * math.log(0.01), 0.1)


@pytest.mark.parametrize(("advantage", "tau"), [(0.5, 1.0), (-0.5, 1.05)])
@pytest.mark.parametrize("ratio", [0.5, 1, 3])
def test_sapo_gates_a_token_smoothly(advantage, tau, ratio):
    gate = 1 / (1 + math.exp(-tau * (ratio - 1)))
    expected = -4 / tau * gate * advantage, -4 * gate * (1 - gate) * ratio * advantage
    assert loss_and_slope(0.1 * ratio, 0.1, advantage, name="sapo") == expected


def test_dppo_stops_a_token_by_its_change_in_probability_since_the_rollout():
    assert loss_and_slope(0.004, 0.001, 1.0, name="dppo") == (-4, -4)  # which PPO would clip
    assert loss_and_slope(0.82, 0.99, -1.0, name="dppo") == (0, 0)  # which PPO would not
    assert loss_and_slope(0.82, 0.99, 0.99, name="dppo") == (-0.82, -0.82)
    assert loss_and_slope(0.5, 0.5, 1.0, rollout=0.25, name="dppo") == (0, 0)
    assert loss_and_slope(0.5, 0.5, 1.0, rollout=0.4, name="dppo") == (-1.25, -1.25)
    # From 0.5, the binary KL is 0.0472 at 0.65 and 0.0540 at 0.66.
    by_kl = {"name": "dppo", "options": {"divergence": "kl"}}
    assert loss_and_slope(0.65, 0.5, 1.0, **by_kl) == (-1.3, -1.3)
    assert loss_and_slope(0.66, 0.5, 1.0, **by_kl) == (0, 0)


def test_distillation_follows_the_reverse_kl():
    expected = math.log(0.1 / 0.4) * 0.5
    assert loss_and_slope(0.1, 0.1, 0.0, teacher=0.4, teacher_coef=0.5) == (expected, expected)


@pytest.mark.parametrize(
    ("mode", "weights"),
    [
        ("token_truncate", (2, 0.9, 0.5)),
        ("token_mask", (0, 0.9, 0)),
        ("sequence_truncate", (2, 2, 0.5)),
        ("sequence_mask", (0, 0, 0)),
    ],
)
def test_importance_ratios_out_of_bounds_are_truncated_or_masked(mode, weights):
    config = algorithm("grpo", importance=mode, importance_floor=0.5)
    slopes = [-weights[0] * A / 3, -weights[1] * A / 3, weights[2] * A / 3]
    assert loss_of_two_samples(config, [1, 1, 1], importance=(3, 0.9, 0.4)) == [sum(slopes), *slopes]


def test_a_sequence_within_bounds_keeps_tokens_that_are_not():
    config = algorithm("grpo", importance="sequence_mask")
    slopes = [-1.5 * A / 3, -1.5 * A / 3, A / 3]
    assert loss_of_two_samples(config, [1, 1, 1], importance=(3, 0.5, 1)) == [sum(slopes), *slopes]


def test_dapo_penalises_overlong_samples_and_can_mask_those_cut_off():
    settings = ["algorithm.advantage=centred", "algorithm.overlong_buffer=4", "algorithm.overlong_penalty=2"]
    group = [scored(1.0, length, max_tokens=10) for length in (2, 6, 7)]
    group.append(scored(1.0, 10, ending="length"))
    _, rewards, metrics = plan_step([group], load_config("train", TrainConfig, settings).algorithm, 1)
    assert rewards == [1, 1, 0.5, -1]
    assert metrics == {"reward/overlong_penalty": 2.5 / 4}
    masking = load_config("train", TrainConfig, [*settings, "algorithm.mask_truncated=true"])
    [sequences], *_ = plan_step([group], masking.algorithm, 1)
    assert [set(sequence.advantages) for sequence in sequences] == [{0.625}, {0.625}, {0.125}]


def test_dynamic_sampling_can_look_at_one_reward_or_one_of_its_keys():
    group = [
        scored(total, verdicts={"right": Verdict(total, details={"acc": 1.0}), "form": Verdict(form)})
        for total, form in [(0.5, 1.0), (0.7, 1.0), (0.9, None)]
    ]
    names = None, "right", "right/acc", "form", "right/absent"
    assert [distinct_rewards(group, name) for name in names] == [3, 3, 1, 1, 0]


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


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(0, 2)])
def test_sliced_logprobs_entropies_and_their_gradients_equal_autograd(monkeypatch, used):
    monkeypatch.setattr(head, "LOGITS_PER_SLICE", 3 * 50)
    torch.manual_seed(0)
    inputs = torch.randn(10, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    targets, upstream = torch.randint(50, [10]), [*torch.randn(2, 10)]
    ours = head.Head(SimpleNamespace(weight=inputs[1], bias=None), 0.7)(inputs[0], targets)[:2]
    distribution = torch.distributions.Categorical(logits=inputs[0] @ inputs[1].T / 0.7)
    plain = distribution.log_prob(targets), distribution.entropy()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        torch.autograd.grad(ours[used], inputs, upstream[used]),
        torch.autograd.grad(plain[used], inputs, upstream[used]),
    )


def test_one_slice_of_logits_is_held_at_a_time(monkeypatch):
    monkeypatch.setattr(head, "LOGITS_PER_SLICE", 3 * 50)
    slices, logits_of = [], head.Head.logits

    def record(self, products, bias):
        assert all(earlier() is None for earlier in slices)
        slices.append(weakref.ref(products))
        return logits_of(self, products, bias)

    monkeypatch.setattr(head.Head, "logits", record)
    scores = head.Head(torch.nn.Linear(8, 50), 1.0)(torch.randn(10, 8), torch.randint(50, [10]))
    scores.logprobs.sum().backward()
    assert len(slices) == 8


@pytest.mark.parametrize("cap", [None, 2.0])
def test_a_head_with_a_bias_a_scale_and_a_cap_equals_autograd(monkeypatch, device, cap):
    monkeypatch.setattr(head, "LOGITS_PER_SLICE", 3 * 50)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((10, 8), (50, 8), (50,))]
    hidden, weight, bias = inputs
    targets, upstream = torch.randint(50, [10], device=device), [*torch.randn(2, 10, device=device)]
    ours = head.Head(SimpleNamespace(weight=weight, bias=bias), 0.7, 0.4, cap)(hidden, targets)[:2]
    logits = (hidden @ weight.T + bias) * 0.4
    distribution = torch.distributions.Categorical(
        logits=(cap * (logits / cap).tanh() if cap else logits) / 0.7
    )
    plain = distribution.log_prob(targets), distribution.entropy()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (ours, plain)))


def sequence_of(prompt_ids, token_ids):
    return TokenSequence(prompt_ids + token_ids, [False] * len(prompt_ids) + [True] * len(token_ids))


def test_observations_are_inputs_and_never_targets():
    batch = collate([TokenSequence([1, 2, 3, 4, 5, 6], [0, 0, 1, 0, 0, 1])], "cpu")
    assert batch.input_ids.tolist() == [1, 2, 3, 4, 5]
    assert (batch.input_ids[batch.predicting].tolist(), batch.targets.tolist()) == ([2, 5], [3, 6])


def test_micro_batches_keep_to_the_budget():
    sequences = [sequence_of([1], [2] * length) for length in (3, 50, 10, 9, 5, 8)]
    packs = pack(sequences, range(6), 24)
    lengths = [[sequences[place].input_length for place in places] for places in packs]
    assert lengths == [[3], [50], [10, 9, 5], [8]]


def test_a_micro_batch_has_no_padding_and_each_prompt_once():
    samples = [([1, 2], [3, 4]), ([1, 2], [7, 8, 9]), ([5], [6])]
    batch = collate([sequence_of(*each) for each in samples], "cpu")
    assert batch.input_ids.tolist() == [1, 2, 3, 7, 8, 5]
    assert batch.positions.tolist() == [0, 1, 2, 2, 3, 0]
    assert batch.input_ids[batch.predicting].tolist() == [2, 3, 2, 7, 8, 5]
    assert batch.targets.tolist() == [3, 4, 7, 8, 9, 6]
