"""The built-in trainer in this process, against plain transformers with one sample at a time."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from rollout import Engine, RolloutError
from tests.adapters import factors_of
from tests.models import (
    ARCHITECTURES,
    load_reference,
    save_fp8_checkpoint,
)
from tests.training.conftest import RATE, groups_from, train_on


def model_of(trainer, folder):
    model = load_reference(folder)
    weights = {name: each.cpu() for name, each in trainer.named_weights()}
    assert weights.keys() == dict(model.named_parameters()).keys()
    model.load_state_dict(weights, strict=False)
    return model


def plain_step(folder, groups, name):
    """Two passes over two parts, by each paper's formula. Returns metrics under the trainer's names."""
    policy, critic = load_reference(folder), load_reference(folder).model
    head = torch.zeros(critic.config.hidden_size, requires_grad=True)

    def values_of(prompt, sample):
        ids = torch.tensor([prompt + sample.token_ids[:-1]])
        return critic(ids).last_hidden_state[0, len(prompt) - 1 :] @ head

    parts = [[], []]
    for index, group in enumerate(groups):
        rewards = torch.tensor(group.rewards)
        scale = 1 if name == "dr_grpo" else rewards.std() + 1e-6
        for sample, reward in zip(group.samples, rewards, strict=True):
            # The critic starts at 0, so with lambda at 1 the return is the discounted reward.
            returns = reward * 0.9 ** torch.arange(len(sample.token_ids)).flip(0)
            parts[index % 2].append((group.prompt_ids, sample, (reward - rewards.mean()) / scale, returns))
    all_returns = torch.cat([each[3] for part in parts for each in part])

    def policy_loss(prompt, sample, advantage, returns):
        if name == "ppo":
            advantage = (returns - all_returns.mean()) / all_returns.std(correction=0)
        ids = torch.tensor(prompt + sample.token_ids)
        logprobs = policy(ids[None, :-1]).logits[0, len(prompt) - 1 :].log_softmax(-1)
        change = logprobs[range(len(logprobs)), sample.token_ids] - torch.tensor(sample.logprobs)
        ratio = change.mean().exp() if name == "gspo" else change.exp()
        low, high = {"gspo": (0.9997, 1.0004), "dapo": (0.8, 1.28)}.get(name, (0.8, 1.2))
        return -torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage).sum()

    def critic_loss(prompt, sample, _, returns):
        values = values_of(prompt, sample)
        return 0.5 * torch.maximum((values - returns) ** 2, (values.clamp(-0.2, 0.2) - returns) ** 2).sum()

    metrics = {}
    learners = [("train", [*policy.parameters()], RATE, policy_loss)]
    learners += [("critic", [*critic.parameters(), head], 5 * RATE, critic_loss)] * (name == "ppo")
    for label, parameters, rate, loss_of in learners:
        optimizer, losses, norms = torch.optim.AdamW(parameters, rate, weight_decay=0), [], []
        for part in parts * 2:
            tokens = sum(len(each[1].token_ids) for each in part)
            loss = sum(loss_of(*each) for each in part) / {"gspo": 6, "dr_grpo": 6 * 12}.get(name, tokens)
            loss.backward()
            losses.append(loss.item())
            norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1.0).item())
            optimizer.step()
            optimizer.zero_grad()
        metrics |= {f"{label}/loss": sum(losses) / 4, f"{label}/grad_norm": max(norms)}
    return metrics


@pytest.mark.parametrize("name", ["grpo", "dapo", "dr_grpo", "gspo", "ppo"])
def test_a_step_of_four_updates_equals_the_plain_formula(build, tiny, name):
    groups = groups_from(load_reference(tiny()))
    settings = [f"algorithm={name}", "algorithm.updates_per_step=2", "algorithm.epochs_per_step=2"]
    metrics = build(*settings, *["algorithm.gamma=0.9"] * (name == "ppo")).train(groups)
    expected = plain_step(tiny(), groups, name)
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert metrics["train/clip_fraction"] > 0


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_packed_samples_do_not_see_each_other(build, tiny, architecture, dtype):
    settings = [f"model.path={tiny(architecture)}", f"model.dtype={dtype}", "trainer.micro_batch_tokens=999"]
    trainer = build(*settings, "trainer.gradient_checkpointing=true")
    metrics = trainer.train(groups_from(load_reference(tiny(architecture))))
    # Rounding can send a token to another expert, which moves its log-prob a long way.
    statistic = "mean" if dtype == "bfloat16" and "num_experts" in ARCHITECTURES[architecture] else "max"
    assert metrics[f"mismatch/logprob_abs_{statistic}"] < (1e-4 if dtype == "float32" else 0.15)


@pytest.mark.parametrize("lora", ["lora.rank=0", "lora.rank=4"])
@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen3_5_moe"])
@pytest.mark.thorough
def test_a_trained_model_with_experts_syncs_saves_and_resumes(build, tiny, tmp_path, architecture, lora):
    folder = tiny(architecture)
    first, second = (build(f"model.path={folder}", lora) for _ in range(2))
    first.train(groups_from(load_reference(folder)))
    first.save(tmp_path)
    second.load(tmp_path)
    engine = Engine(folder, device="cpu", adapter=second.rank.adapter())
    before = engine.weight_checksums()
    engine.update_weights(second.named_weights())
    assert before != engine.weight_checksums() == Engine(tmp_path, device="cpu").weight_checksums()
    assert second.train(groups_from(load_reference(tmp_path)))["mismatch/logprob_abs_max"] < 1e-4


@pytest.mark.parametrize("lora", ["lora.rank=0", "lora.rank=4"])
@pytest.mark.parametrize("architecture", ["gemma3", "gpt_oss"])
@pytest.mark.thorough
def test_a_critic_a_reference_and_a_teacher_of_another_family(build, tiny, tmp_path, architecture, lora):
    folder, teacher = tiny(architecture, sliding_window=6), tiny("qwen3_5")
    settings = [f"model.path={folder}", "algorithm=ppo", "algorithm.kl_coef=0.1", lora]
    settings += ["algorithm.updates_per_step=1", "algorithm.epochs_per_step=1"]
    trainer = build(*settings, f"teacher.path={teacher}", "algorithm.teacher_coef=0.1")
    groups = groups_from(load_reference(folder))
    metrics = trainer.train(groups)
    assert metrics["mismatch/logprob_abs_max"] < 1e-4
    assert metrics["train/kl"] < 1e-7
    assert metrics["critic/grad_norm"] > 0
    drawn, taught = (
        np.concatenate([sample.logprobs for group in scored_groups for sample in group.samples])
        for scored_groups in (groups, groups_from(load_reference(teacher)))
    )
    assert metrics["train/teacher_kl"] == pytest.approx((drawn - taught).mean(), abs=1e-4)
    trainer.save(tmp_path)
    later = trainer.train(groups_from(load_reference(tmp_path)))
    assert later["mismatch/logprob_abs_max"] < 1e-4 < later["train/kl"]


def test_an_fp8_checkpoint_is_trained_and_saved_unquantised(build, tiny, tmp_path):
    plain = save_fp8_checkpoint(tiny("qwen3_moe"), tmp_path / "fp8")
    trainer = build(f"model.path={tmp_path}/fp8")
    assert trainer.train(groups_from(plain))["mismatch/logprob_abs_max"] < 1e-4
    trainer.save(tmp_path)
    assert "quantization" not in (tmp_path / "config.json").read_text()


def test_older_tokens_are_weighted_by_their_ratio_and_kept_from_the_guard(build, tiny):
    groups = groups_from(load_reference(tiny()))
    fresh = build("trainer.learning_rate=0").train(groups)
    # As if older weights had given every token twice the probability.
    older = [
        replace(
            group,
            samples=[
                replace(each, logprobs=[p + math.log(2) for p in each.logprobs]) for each in group.samples
            ],
        )
        for group in groups
    ]
    trainer = build()
    trainer.version = 2
    stale = train_on(trainer, older, age=2)
    assert stale["train/grad_norm"] == pytest.approx(fresh["train/grad_norm"] / 2, rel=1e-3)
    assert (stale["partial/stale_fraction"], stale["partial/staleness_max"]) == (1, 2)
    assert "mismatch/logprob_abs_mean" not in stale


def test_tokens_of_a_later_version_than_the_policys_are_still_checked(build, tiny):
    groups = groups_from(load_reference(tiny()))
    for sample in (sample for group in groups for sample in group.samples):
        sample.logprobs[:] = [logprob - 1 for logprob in sample.logprobs]
    with pytest.raises(RolloutError, match="differ from the trainer's by 1 on average"):
        train_on(build(), groups, age=-3)


def test_the_critic_learns_the_returns(build, tiny):
    trainer = build("algorithm=ppo", "trainer.learning_rate=0", "algorithm.critic_learning_rate=3e-3")
    groups = groups_from(load_reference(tiny()))
    explained = [trainer.train(groups)["critic/explained_variance"] for _ in range(15)]
    assert explained[0] == pytest.approx(0, abs=1e-6)
    assert explained[-1] > 0.5


@pytest.mark.parametrize("lora", ["lora.rank=0", "lora.rank=4"])
def test_ppo_goes_on_from_a_checkpoint_as_if_it_had_not_stopped(build, tiny, tmp_path, lora):
    first, second = (build("algorithm=ppo", "algorithm.kl_coef=0.1", lora) for _ in range(2))
    first.train(groups_from(load_reference(tiny())))
    first.leave_and_return()
    first.save(tmp_path)
    second.load(tmp_path)
    groups = groups_from(load_reference(tmp_path), seed=1)
    expected = first.train(groups)
    assert second.train(groups) == pytest.approx(expected, rel=1e-5, abs=1e-7)
    assert expected["mismatch/logprob_abs_max"] < 1e-4 < expected["train/kl"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lora_syncs_and_saves_what_peft_computes(build, tiny, tmp_path, dtype):
    folder = tiny("llama")
    settings = ["lora.rank=4", "lora.targets=[q_proj,down_proj]", "trainer.gradient_checkpointing=true"]
    trainer = build(f"model.path={folder}", f"model.dtype={dtype}", "algorithm.kl_coef=0.1", *settings)
    base = load_reference(folder)
    for seed in range(2):
        trainer.save(tmp_path)
        trainer.train(groups_from(load_reference(tmp_path), seed))
    trainer.save(tmp_path)
    by_peft = PeftModel.from_pretrained(load_reference(folder), tmp_path)
    factors = {name.removeprefix("base_model.model."): each for name, each in factors_of(by_peft).items()}
    synced = {name: each.cpu() for name, each in trainer.named_weights()}
    torch.testing.assert_close(factors, synced, atol=0, rtol=0)
    merged = by_peft.merge_and_unload().state_dict()
    moved = {name.split(".")[-2] for name, each in base.state_dict().items() if not each.equal(merged[name])}
    assert moved == {"q_proj", "down_proj"}


def test_lora_refuses_unknown_targets_and_a_changed_base(build, tiny, tmp_path):
    with pytest.raises(RolloutError, match=r"lora.targets names \['lm_head'\].*q_proj"):
        build("lora.rank=4", "lora.targets=[q_proj,lm_head]")
    trainer = build("lora.rank=4")
    trainer.train(groups_from(load_reference(tiny())))
    trainer.save(tmp_path)
    other = shutil.copytree(tiny(), tmp_path / "other")
    weights = load_file(tiny() / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * 2}, other / "model.safetensors")
    with pytest.raises(RolloutError, match=r"other base weights.*model.norm.weight"):
        build("lora.rank=4", f"model.path={other}").load(tmp_path)
