"""Our losses and advantages against veRL's functions, on the same tensors."""

import numpy as np
import pytest
import torch
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.workers.config import ActorConfig

from rollout.training.algorithm.advantages import generalised_advantages
from tests.training.formulas import Padded, algorithm

AVERAGES = {"tokens": "token-mean", "samples": "seq-mean-token-mean", "sums": "seq-mean-token-sum"}
AVERAGES["max_tokens"] = "seq-mean-token-sum-norm"


def verls_loss(batch, config, name, old, low, high, weights=None):
    actor = ActorConfig(
        strategy="fsdp",
        rollout_n=4,
        ppo_micro_batch_size_per_gpu=1,
        clip_ratio_low=low,
        clip_ratio_high=high,
        clip_ratio_c=20.0,  # DPPO's cap. As a dual clip, which we do not have, it is out of reach.
    )
    advantages, mask = batch.advantages(config)[:, None].expand(8, 10), batch.mask.float()
    function = core_algos.get_policy_loss_fn(name)
    return function(old, batch.logprobs, advantages, mask, AVERAGES[config.average], actor, weights)[0]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *((name, "vanilla") for name in ("grpo", "dapo", "dr_grpo", "rloo")),
        *((name, name) for name in ("gspo", "cispo", "sapo")),
    ],
)
def test_a_loss_equals_verls(ours, theirs):
    batch, config = Padded(), algorithm(ours, **{"clip_high": 0.3} if ours == "cispo" else {})
    found = batch.our_loss(config)
    expected = verls_loss(batch, config, theirs, batch.old, config.clip_low, config.clip_high)
    torch.testing.assert_close((found, batch.slopes(found)), (expected, batch.slopes(expected)))


@pytest.mark.parametrize(("divergence", "threshold"), [("tv", 0.15), ("kl", 0.05)])
def test_dppos_gradient_equals_verls(divergence, threshold):
    """Its value is another surrogate of that gradient than the paper's."""
    batch, config = Padded(), algorithm("dppo", options={"divergence": divergence})
    found = batch.slopes(batch.our_loss(config, with_rollout=True))
    expected = verls_loss(batch, config, f"dppo_{divergence}", batch.rollout, threshold, threshold)
    torch.testing.assert_close(found, batch.slopes(expected))
    assert (found[batch.mask] == 0).any()


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(("action", "floor", "threshold"), [("truncate", 0, 1.5), ("mask", 0.98, "0.98_1.5")])
def test_importance_weights_equal_verls(level, action, floor, threshold):
    config = algorithm("grpo", importance=f"{level}_{action}", importance_cap=1.5, importance_floor=floor)
    batch = Padded()
    weights, _ = compute_rollout_correction_weights(
        batch.old - batch.rollout, batch.mask.float(), level, threshold
    )
    expected = verls_loss(batch, config, "vanilla", batch.old, 0.2, 0.2, weights)
    torch.testing.assert_close(
        batch.slopes(batch.our_loss(config, with_rollout=True)), batch.slopes(expected)
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [("grpo", "grpo", {}), ("dr_grpo", "grpo", {"norm_adv_by_std_in_grpo": False}), ("rloo", "rloo", {})],
)
def test_an_advantage_equals_verls(ours, theirs, options):
    batch, function = Padded(), core_algos.get_adv_estimator_fn(theirs)
    expected, _ = function(batch.rewards[:, None].clone(), torch.ones(8, 1), np.arange(8) // 4, **options)
    torch.testing.assert_close(batch.advantages(algorithm(ours)), expected[:, 0])


def test_gae_equals_verls():
    values, rewards = torch.tensor([[0.2, 0.5, -0.1, 0.4]]), torch.tensor([[0, 0, 0, 1.5]])
    _, returns = core_algos.compute_gae_advantage_return(rewards, values, torch.ones(1, 4), 0.9, 0.8)
    found = generalised_advantages(values[0].tolist(), 1.5, 0.9, 0.8)
    torch.testing.assert_close(torch.tensor([found]), returns - values)
