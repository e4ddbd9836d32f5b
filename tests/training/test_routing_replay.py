"""The policy uses the experts that it is given, which here are random and so not its routers' own."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rollout import Policy, RolloutError
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.learning import learn
from rollout.controller.planning import plan_step
from rollout.training.micro_batches import collate
from rollout.training.routing import routers_of
from rollout.training.trainer import NativeTrainer
from tests.models import load_reference
from tests.training.conftest import episodes_of, groups_from
from tests.training.test_gradients import kept_gradients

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


def forced_logprobs(model, sequence, differing):
    ids, prompt_length = torch.tensor(sequence.token_ids), len(sequence.prompt_ids)
    with forced(model, sequence.experts, differing):
        logits = model(ids[None, :-1]).logits[0, prompt_length - 1 :]
    return -F.cross_entropy(logits, ids[prompt_length:], reduction="none")


def logprobs_of(minibatches):
    return torch.tensor(np.concatenate([each.logprobs for minibatch in minibatches for each in minibatch]))


def drawn_with_random_experts(model, algorithm, dtype=np.uint8, shares_prompts=True):
    """If it shares prompts, the first two samples of each have the same experts for it, and the third not."""
    minibatches, rewards, _ = plan_step(episodes_of(groups_from(model)), algorithm, step=1)
    rng = np.random.default_rng(0)
    for minibatch in minibatches:
        for number, sequence in enumerate(minibatch):
            shape = sequence.input_length, len(routers_of(model)), EXPERTS
            experts = rng.random(shape).argsort()[..., :CHOSEN].astype(dtype)
            if shares_prompts and number % 3 == 1:
                prompt = slice(len(sequence.prompt_ids))
                experts[prompt] = minibatch[number - 1].experts[prompt]
            sequence = replace(sequence, experts=experts)
            minibatch[number] = replace(sequence, logprobs=forced_logprobs(model, sequence, []))
    return minibatches, rewards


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
@pytest.mark.thorough
def test_logprobs_and_gradients_are_those_of_the_given_experts(build, tiny, architecture, changes, dtype):
    folder = tiny(architecture, **changes)
    settings = ["trainer.max_grad_norm=1e9", "trainer.gradient_checkpointing=true"]
    trainer, model = build(f"model.path={folder}", *SETTINGS, *settings), load_reference(folder)
    [sequences], rewards = drawn_with_random_experts(model, trainer.config.algorithm, dtype)
    found = kept_gradients(trainer)
    assert learn(trainer, [sequences], rewards)["mismatch/logprob_abs_max"] < 1e-4
    for sequence in sequences:
        loss = -(torch.tensor(sequence.advantages) * forced_logprobs(model, sequence, [])).sum()
        (loss / (len(sequences) * 12)).backward()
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
    minibatches, rewards = drawn_with_random_experts(model, trainer.config.algorithm, shares_prompts=False)
    sequences, passes = [each for minibatch in minibatches for each in minibatch], []
    trainer.trainer.network.register_forward_hook(
        lambda _, __, output: passes.append(output.logprobs.detach()) if torch.is_grad_enabled() else None
    )
    metrics = learn(trainer, minibatches, rewards)

    assert metrics["mismatch/logprob_abs_max"] < 1e-4
    replayed = logprobs_of(minibatches)
    torch.testing.assert_close(torch.cat(passes).cpu(), replayed.repeat(2), atol=1e-4, rtol=0)
    free, *_ = plan_step(episodes_of(groups_from(model)), trainer.config.algorithm, step=1)
    for role in ("reference", "teacher"):
        found = torch.cat(trainer.logprobs(sequences, role))
        torch.testing.assert_close(found, logprobs_of(free), atol=1e-4, rtol=0)
    values = trainer.logprobs(sequences, "critic")
    assert torch.cat(values).any()
    torch.testing.assert_close(
        values, trainer.logprobs([replace(each, experts=None) for each in sequences], "critic")
    )

    differing = []
    for sequence in sequences:
        forced_logprobs(model, sequence, differing)
    assert metrics["mismatch/routing_fraction"] == pytest.approx(torch.cat(differing).float().mean().item())


def test_a_prompt_is_shared_only_with_equal_experts(tiny):
    algorithm = load_config("train", TrainConfig, []).algorithm
    [sequences], _ = drawn_with_random_experts(load_reference(tiny("qwen3_moe")), algorithm)
    samples = sequences[3:6]
    batch = collate(samples, torch.device("cpu"), replays=True)
    assert len(batch.input_ids) == sum(each.input_length for each in samples) - len(samples[0].prompt_ids)


def test_experts_are_not_used_without_the_setting(build, tiny):
    folder = tiny("qwen3_moe")
    trainer = build(f"model.path={folder}")
    minibatches, rewards = drawn_with_random_experts(load_reference(folder), trainer.config.algorithm)
    with pytest.raises(RolloutError, match="differ from the trainer's"):
        learn(trainer, minibatches, rewards)


def test_a_missing_or_damaged_record_is_refused(build, tiny):
    folder = tiny("qwen3_moe")
    trainer = build(f"model.path={folder}", *SETTINGS)
    [[*others, last]], _ = drawn_with_random_experts(load_reference(folder), trainer.config.algorithm)
    for experts, message in [
        (None, "no record of its experts"),
        (last.experts[1:], rf"needs integers \[{last.input_length}, 2, 3\]"),
        (last.experts[:, :1], "needs integers"),
        (last.experts.astype(np.float32), "experts of float32"),
        (last.experts + 1, "numbered from 0 to 7"),
        (last.experts.astype(np.int8) - 1, "from -1 to"),
        (np.zeros_like(last.experts), "same expert twice for token 0"),
    ]:
        with pytest.raises(RolloutError, match=f"A sample of rows.jsonl:4 .*{message}"):
            trainer.forward_backward([*others, replace(last, experts=experts, origin="rows.jsonl:4")])


class WithoutReplay(NativeTrainer):
    supports_routing_replay = False


def test_a_dense_model_and_a_trainer_without_support_are_refused(tiny):
    settings = {"trainer.routing_replay": True}
    with pytest.raises(RolloutError, match=r"trainer.routing_replay .* qwen3 model has no experts"):
        Policy(tiny(), settings)
    with pytest.raises(RolloutError, match="WithoutReplay needs supports_routing_replay"):
        Policy(tiny("gpt_oss"), settings | {"trainer.class_path": f"{__name__}.WithoutReplay"})
