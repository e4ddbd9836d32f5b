"""Our losses and advantages against veRL's functions, on the same tensors."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from verl import DataProto
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.ray_trainer import apply_kl_penalty
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.workers.config import ActorConfig

from rollout.controller.learning import with_gae, with_kl_penalty
from rollout.controller.planning import group_advantages
from rollout.episodes.episode import Episode, Score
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
        clip_ratio_c=config.dual_clip or 20.0,  # DPPO's cap, which as a dual clip is out of reach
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


def test_the_dual_clip_equals_verls():
    batch, config = Padded(), algorithm("grpo", dual_clip=1.3)
    found, expected = batch.our_loss(config), verls_loss(batch, config, "vanilla", batch.old, 0.2, 0.2)
    torch.testing.assert_close((found, batch.slopes(found)), (expected, batch.slopes(expected)))
    assert found < batch.our_loss(algorithm("grpo")) - 0.001


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "abs", "k1+", "k3+", "abs+"])
def test_a_kl_in_the_loss_equals_verls(estimator):
    batch, config = Padded(), algorithm("grpo", kl_coef=0.3, kl_estimator=estimator)
    batch.reference[0, :2] += torch.tensor([4.0, -25.0])  # past k3's two bounds
    kl = core_algos.kl_penalty(batch.logprobs, batch.reference, estimator)
    expected = verls_loss(batch, config, "vanilla", batch.old, 0.2, 0.2)
    expected = expected + 0.3 * core_algos.agg_loss(kl, batch.mask.float(), "token-mean")
    found = batch.our_loss(config)
    torch.testing.assert_close((found, batch.slopes(found)), (expected, batch.slopes(expected)))


def verls_rewards(batch, estimator):
    """For each token, with the KL penalty."""
    scores = torch.zeros(8, 10)
    scores[range(8), torch.tensor(batch.lengths) - 1] = batch.rewards
    tensors = {"old_log_probs": batch.old, "ref_log_prob": batch.reference, "token_level_scores": scores}
    data = DataProto.from_dict(tensors | {"response_mask": batch.mask.float()})
    return apply_kl_penalty(data, core_algos.FixedKLController(0.3), estimator)[0].batch[
        "token_level_rewards"
    ]


def episodes_and_policy(batch, config, outputs):
    """The policy stands for models that give the batch's reference log-probs, and these outputs."""
    episodes = []
    for row, length in enumerate(batch.lengths):
        drawn = {"token_ids": [1] * length, "logprobs": [0] * length, "weight_versions": [0] * length}
        episodes.append(Episode(prompt_ids=[row], score=Score(batch.rewards[row].item(), {}), **drawn))

    def rows_of(table, sequences):
        return [table[each.token_ids[0], : each.target_count] for each in sequences]

    return episodes, SimpleNamespace(
        config=SimpleNamespace(algorithm=config),
        logprobs=lambda sequences, *_: rows_of(outputs, sequences),
        with_frozen_logprobs=lambda sequences: [
            each.with_columns(reference_logprobs=rows_of(batch.reference, [each])[0]) for each in sequences
        ],
    )


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "abs"])
@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_a_groups_advantages_with_the_kl_in_the_reward_equal_verls(name, estimator):
    batch, config = Padded(), algorithm(name, kl_coef=0.3, kl_in="reward", kl_estimator=estimator)
    episodes, policy = episodes_and_policy(batch, config, batch.old)
    groups, _ = with_kl_penalty(policy, [episodes[:4], episodes[4:]])
    function = core_algos.get_adv_estimator_fn(name)
    expected, _ = function(verls_rewards(batch, estimator), batch.mask.float(), np.arange(8) // 4)
    torch.testing.assert_close(torch.tensor(group_advantages(groups, config, 1)[0]).flatten(), expected[:, 0])


def test_gae_with_the_kl_in_the_reward_equals_verls():
    batch, values = Padded(), torch.randn(8, 10, generator=torch.Generator().manual_seed(1))
    config = algorithm("ppo", kl_coef=0.3, kl_in="reward", kl_estimator="k1", gamma=0.9, gae_lambda=0.8)
    episodes, policy = episodes_and_policy(batch, config, values)
    sequences = policy.with_frozen_logprobs(
        episode.sequences[0].with_columns(old_logprobs=old[:length])
        for episode, old, length in zip(episodes, batch.old, batch.lengths, strict=True)
    )
    sequences, _ = with_gae(policy, sequences, batch.rewards.tolist(), config)
    advantages, returns = core_algos.compute_gae_advantage_return(
        verls_rewards(batch, "k1"), values, batch.mask.float(), 0.9, 0.8
    )
    found = [
        np.concatenate([getattr(each, name) for each in sequences]) for name in ("advantages", "returns")
    ]
    bessel = (1 - 1 / sum(batch.lengths)) ** -0.5  # veRL's variance has this correction
    expected = [advantages[batch.mask] * bessel, returns[batch.mask]]
    torch.testing.assert_close(list(map(torch.tensor, found)), expected)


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
