"""The policy uses the experts that it is given, which here are random and so not its routers' own."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rollout import RolloutError
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.preflight import _check_trainer_class
from rollout.episodes.trajectory import Share
from rollout.training.interface import share_of
from rollout.training.micro_batches import collate, input_length
from rollout.training.routing import routers_of
from rollout.training.tensor_files import whole
from rollout.training.trainer import NativeTrainer
from tests.models import load_reference
from tests.training.conftest import groups_from

SETTINGS = ["trainer.routing_replay=true", "algorithm=dr_grpo", "algorithm.importance_cap=null"]
EXPERTS, CHOSEN = 8, 3


@contextmanager
def forced(model, experts, differing):
    """transformers' routers run as they are, except that their `topk` gives these experts."""
    topk, layers = torch.topk, iter(torch.from_numpy(experts.astype(np.int64)).unbind(1))

    def given(scores, count, dim):
        chosen, own = next(layers), topk(scores, count, dim).indices
        differing.append((chosen[:, :, None] != own[:, None]).all(-1))
        return scores.gather(1, chosen), chosen

    def in_patch(forward):
        def run(hidden):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(torch, "topk", given)
                return forward(hidden)

        return run

    with pytest.MonkeyPatch.context() as patch:
        for router in routers_of(model):
            patch.setattr(router, "forward", in_patch(router.forward))
        yield


def forced_logprobs(model, trajectory, differing):
    ids = torch.from_numpy(np.concatenate([trajectory.prompt_ids, trajectory.tokens["token_ids"]])).long()
    with forced(model, trajectory.experts, differing):
        logits = model(ids[None, :-1]).logits[0, len(trajectory.prompt_ids) - 1 :]
    return -F.cross_entropy(logits, ids[len(trajectory.prompt_ids) :], reduction="none")


def drawn_with_random_experts(model, algorithm, dtype=np.uint8, shares_prompts=True):
    """If it shares prompts, the first two samples of each have the same experts for it, and the third not."""
    rng, minibatches = np.random.default_rng(0), []
    for minibatch in share_of(groups_from(model), algorithm).minibatches:
        minibatches.append([])
        for number, trajectory in enumerate(minibatch):
            shape = input_length(trajectory), len(routers_of(model)), EXPERTS
            experts = rng.random(shape).argsort()[..., :CHOSEN].astype(dtype)
            if shares_prompts and number % 3 == 1:
                prompt = slice(len(trajectory.prompt_ids))
                experts[prompt] = minibatches[-1][-1].experts[prompt]
            trajectory = replace(trajectory, experts=experts, tokens=trajectory.tokens.copy())
            trajectory.tokens["logprobs"] = forced_logprobs(model, trajectory, []).detach().numpy()
            minibatches[-1].append(trajectory)
    return Share(minibatches, 0)


@pytest.mark.parametrize(
    ("architecture", "changes", "dtype"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, np.uint8),
        ("qwen3_moe", {"norm_topk_prob": True}, np.int64),
        ("qwen3_next", {}, np.uint16),
        ("qwen3_5_moe", {}, np.int16),
        ("gpt_oss", {}, np.uint8),
    ],
)
def test_logprobs_and_gradients_are_those_of_the_given_experts(build, tiny, architecture, changes, dtype):
    folder = tiny(architecture, **changes)
    settings = ["trainer.max_grad_norm=1e9", "trainer.gradient_checkpointing=true"]
    trainer, model = build(f"model.path={folder}", *SETTINGS, *settings), load_reference(folder)
    share, found = drawn_with_random_experts(model, trainer._config.algorithm, dtype), {}

    def keep(*_):
        for name, parameter in trainer._optimizer.parameters.items():
            found[name] = whole(parameter.grad).to("cpu", copy=True)

    trainer._optimizer._adam.register_step_pre_hook(keep)
    assert trainer.train_share(share)["mismatch/logprob_abs_max"] < 1e-4
    for trajectory in share.trajectories:
        loss = -trajectory.advantage * forced_logprobs(model, trajectory, []).sum()
        (loss / (len(share.trajectories) * 12)).backward()
    assert all(router.weight.grad.norm() > 1e-4 for router in routers_of(model))
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("lora", ["lora.rank=0", "lora.rank=4"])
def test_every_pass_of_the_policy_replays_and_no_other_networks_does(build, tiny, lora):
    folder = tiny("qwen3_moe")
    settings = [f"model.path={folder}", "trainer.routing_replay=true", "trainer.learning_rate=0", lora]
    settings += ["algorithm=ppo", "algorithm.updates_per_step=2", "algorithm.epochs_per_step=2"]
    settings += ["algorithm.kl_coef=0.1", f"teacher.path={folder}", "algorithm.teacher_coef=0.1"]
    trainer, model = build(*settings, "algorithm.critic_learning_rate=1e-3"), load_reference(folder)
    share = drawn_with_random_experts(model, trainer._config.algorithm, shares_prompts=False)
    passes = []
    trainer._policy.register_forward_hook(
        lambda _, given, output: passes.append((given[0], output[0])) if torch.is_grad_enabled() else None
    )
    metrics = trainer.train_share(share)

    assert metrics["mismatch/logprob_abs_max"] < 1e-4
    for batch, logprobs in passes:
        torch.testing.assert_close(logprobs, batch.rollout_logprobs, atol=1e-4, rtol=0)
    batches = [batch for batch, _ in passes[: len(passes) // 2]]
    free = share_of(groups_from(model), trainer._config.algorithm).trajectories
    free_logprobs = torch.from_numpy(np.concatenate([sample.tokens["logprobs"] for sample in free]))
    for name in ("reference_logprobs", "teacher_logprobs"):
        found = torch.cat([getattr(batch, name) for batch in batches]).cpu()
        torch.testing.assert_close(found, free_logprobs, atol=1e-4, rtol=0)
    with torch.no_grad():
        critic = trainer._critic.network
        assert critic(batches[0]).any()
        torch.testing.assert_close(critic(batches[0]), critic(replace(batches[0], replay=None)))

    differing = []
    for trajectory in share.trajectories:
        forced_logprobs(model, trajectory, differing)
    assert metrics["mismatch/routing_fraction"] == pytest.approx(torch.cat(differing).float().mean().item())


def test_a_prompt_is_shared_only_with_equal_experts(tiny):
    algorithm = load_config("train", TrainConfig, []).algorithm
    samples = drawn_with_random_experts(load_reference(tiny("qwen3_moe")), algorithm).trajectories[3:6]
    batch = collate(samples, 0, torch.device("cpu"))
    assert len(batch.input_ids) == sum(map(input_length, samples)) - len(samples[0].prompt_ids)


def test_experts_are_not_used_without_the_setting(build, tiny):
    folder = tiny("qwen3_moe")
    trainer = build(f"model.path={folder}")
    share = drawn_with_random_experts(load_reference(folder), trainer._config.algorithm)
    with pytest.raises(RolloutError, match="differ from the trainer's"):
        trainer.train_share(share)


def test_a_missing_or_damaged_record_is_refused(build, tiny):
    folder = tiny("qwen3_moe")
    trainer = build(f"model.path={folder}", *SETTINGS)
    *others, last = drawn_with_random_experts(load_reference(folder), trainer._config.algorithm).trajectories
    for experts, message in [
        (None, "no record of its experts"),
        (last.experts[1:], rf"needs integers \[{input_length(last)}, 2, 3\]"),
        (last.experts[:, :1], "needs integers"),
        (last.experts.astype(np.float32), "experts of float32"),
        (last.experts + 1, "numbered from 0 to 7"),
        (last.experts.astype(np.int8) - 1, "from -1 to"),
        (np.zeros_like(last.experts), "same expert twice for token 0"),
    ]:
        with pytest.raises(RolloutError, match=f"A sample of rows.jsonl:4 .*{message}"):
            trainer.train_share(Share([[*others, replace(last, experts=experts, origin="rows.jsonl:4")]], 0))


class WithoutReplay(NativeTrainer):
    supports_routing_replay = False


def test_a_dense_model_and_a_trainer_without_support_are_refused(tiny):
    def check(*settings):
        _check_trainer_class(load_config("train", TrainConfig, ["trainer.routing_replay=true", *settings]))

    with pytest.raises(RolloutError, match=r"trainer.routing_replay .* qwen3 model has no experts"):
        check(f"model.path={tiny()}")
    with pytest.raises(RolloutError, match="WithoutReplay needs supports_routing_replay"):
        check(f"model.path={tiny('gpt_oss')}", f"trainer.class_path={__name__}.WithoutReplay")
