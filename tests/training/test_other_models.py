"""A reference and a critic of their own, the critic's warm-up, and the KL in the reward."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from rollout import RolloutError
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller import reinforcement
from rollout.controller.launch import prepare
from rollout.controller.record import Record
from rollout.episodes.episode import Episode, Score
from rollout.policy.gpu_plan import TRAINING
from tests.jobs import tiny_job
from tests.models import byte_tokenizer, load_reference, reference_logprobs
from tests.training.conftest import episodes_of, groups_from
from tests.training.test_gpu_plan import plan_of
from tests.training.test_gradients import kept_gradients, train_and_keep_gradients


def sequences_of(groups):
    return [episode.sequences[0] for group in episodes_of(groups) for episode in group]


def logprobs_under(model, groups):
    return [
        reference_logprobs(model, group.prompt_ids, sample.token_ids)
        for group in groups
        for sample in group.samples
    ]


def save_classifier(source, folder, kind=AutoModelForSequenceClassification, labels=1):
    torch.manual_seed(0)
    model = kind.from_pretrained(source, num_labels=labels, dtype=torch.float32).eval()
    for parameter in model.score.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    byte_tokenizer(True).save_pretrained(folder)
    return model


@pytest.mark.parametrize("settings", [[], ["lora.rank=4"]])
def test_the_reference_is_the_model_that_is_named(build, tiny, settings):
    folder = tiny("llama", seed=1, vocab_size=384)
    policy = build("algorithm.kl_coef=0.1", f"reference.path={folder}", *settings)
    groups = groups_from(load_reference(tiny()))
    theirs, ours = (logprobs_under(load_reference(each), groups) for each in (folder, tiny()))
    torch.testing.assert_close(policy.logprobs(sequences_of(groups), "reference"), theirs, atol=1e-4, rtol=0)
    gaps = torch.cat(theirs) - torch.cat(ours)
    expected = (gaps.exp() - gaps - 1).clamp(max=10).mean().item()
    assert policy.train(groups)["train/kl"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("architecture", "kind", "settings"),
    [
        ("llama", AutoModelForSequenceClassification, []),
        ("qwen2", AutoModelForTokenClassification, ["lora.rank=4"]),
    ],
)
def test_a_critic_starts_from_a_reward_models_values(build, tiny, tmp_path, architecture, kind, settings):
    model = save_classifier(tiny(architecture, seed=1, hidden_size=32), tmp_path / "critic", kind)
    policy = build("algorithm=ppo", f"critic.path={tmp_path / 'critic'}", *settings)
    groups = groups_from(load_reference(tiny()))
    sequences, expected = sequences_of(groups), []
    for each in sequences:
        hidden = model.model(torch.tensor(each.token_ids)[None]).last_hidden_state[0]
        expected.append(model.score(hidden)[each.target_places - 1, 0].detach())
    torch.testing.assert_close(policy.logprobs(sequences, "critic"), expected, atol=1e-4, rtol=0)

    policy.save(tmp_path / "saved")
    policy.train(groups)
    assert (torch.cat(policy.logprobs(sequences, "critic")) - torch.cat(expected)).abs().mean() > 0.01
    policy.load(tmp_path / "saved")
    torch.testing.assert_close(policy.logprobs(sequences, "critic"), expected, atol=1e-4, rtol=0)


@pytest.mark.thorough
@pytest.mark.parametrize("settings", [[], ["lora.rank=4"]])
def test_the_plan_counts_both(build, tiny, settings):
    settings = [*settings, "algorithm=ppo", "algorithm.kl_coef=0.1", "model.dtype=bfloat16"]
    settings += [f"reference.path={tiny('llama', num_hidden_layers=3)}"]
    settings += [f"critic.path={tiny('llama', hidden_size=128)}"]
    parts = plan_of(str(tiny()), *settings, "engine.max_model_len=64").phases[TRAINING]
    models = build(*settings).rank.models
    for role in ("reference", "critic"):
        assert parts[role.title()] == pytest.approx(models[role].state_bytes, rel=0.002)


def test_only_the_critic_learns_in_its_warm_up(build, tiny):
    policy = build("algorithm=ppo", "algorithm.critic_warmup_steps=2", f"critic.path={tiny('llama', seed=1)}")
    groups = groups_from(load_reference(tiny()))
    start = {name: tensor.clone() for name, tensor in policy.named_weights()}
    with pytest.raises(RolloutError, match="differ from the trainer's"):
        policy.train(groups_from(load_reference(tiny("llama", seed=1))))
    first, second = policy.train(groups), policy.train(groups)
    assert second["critic/loss"] < first["critic/loss"] and "train/loss" not in second
    torch.testing.assert_close(dict(policy.named_weights()), start, atol=0, rtol=0)
    assert policy.train(groups)["train/grad_norm"] > 0


def test_a_step_with_the_kl_in_the_reward_is_one_on_the_lowered_rewards(build, tiny, monkeypatch):
    folder, groups = tiny("llama", seed=1, vocab_size=384), groups_from(load_reference(tiny()))
    lowered, penalties = [], []
    for group in groups:
        ours, theirs = (logprobs_under(load_reference(each), [group]) for each in (tiny(), folder))
        own = [0.05 * (mine - other).sum().item() for mine, other in zip(ours, theirs, strict=True)]
        lowered.append(replace(group, rewards=(torch.tensor(group.rewards) - torch.tensor(own)).tolist()))
        penalties += own
    _, expected = train_and_keep_gradients(build(), lowered)

    kl = ["algorithm.kl_coef=0.05", "algorithm.kl_in=reward", "algorithm.kl_estimator=k1"]
    policy = build(*kl, f"reference.path={folder}")
    found, metrics = kept_gradients(policy), {}
    episodes = [
        [
            Episode(prompt_ids=group.prompt_ids, score=Score(reward, {})).after_drawing(sample)
            for sample, reward in zip(group.samples, group.rewards, strict=True)
        ]
        for group in groups
    ]
    collector = SimpleNamespace(next_batch=lambda _: episodes, drawn={}, mark_trained=lambda _: None)
    monkeypatch.setattr(reinforcement, "Collector", lambda *_: collector)
    monkeypatch.setattr(reinforcement, "Sampler", lambda *_: None)
    monkeypatch.setattr(reinforcement, "record", lambda *_: None)
    task = SimpleNamespace(advantage_code=None, loss_code=None, pass_rule=None)
    policy.engines = None
    tracker = SimpleNamespace(add=metrics.update, phase=nullcontext)
    reinforcement.Reinforcement(SimpleNamespace(config=policy.config, task=task), policy, tracker).train(1)
    assert metrics["reward/kl_penalty"] == pytest.approx(sum(penalties) / len(penalties), abs=1e-4)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_a_critic_learns_the_returns_after_each_tokens_penalty(build, tiny):
    folder, groups = tiny("llama", seed=1, vocab_size=384), groups_from(load_reference(tiny()))
    kl = ["algorithm.kl_coef=0.2", "algorithm.kl_in=reward", "algorithm.kl_estimator=k1"]
    metrics = build("algorithm=ppo", "algorithm.updates_per_step=1", *kl, f"reference.path={folder}").train(
        groups
    )
    ours, theirs = (logprobs_under(load_reference(each), groups) for each in (tiny(), folder))
    rewards = [reward for group in groups for reward in group.rewards]
    returns = [
        reward - 0.2 * (mine - other).flip(0).cumsum(0)
        for reward, mine, other in zip(rewards, ours, theirs, strict=True)
    ]
    assert metrics["critic/loss"] == pytest.approx(torch.cat(returns).square().mean().item() / 2, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm.critic_warmup_steps=2", "needs a critic"),
        ("algorithm=cispo algorithm.dual_clip=3", "cispo would ignore it"),
        ("algorithm.kl_estimator=k1", "kl_estimator needs algorithm.kl_coef"),
        ("algorithm.kl_in=reward algorithm.keep_reference=true", "reward needs algorithm.kl_coef"),
        ("algorithm.kl_in=reward algorithm.kl_coef=1 algorithm.kl_estimator=k3+", "Leave the . out"),
        ("algorithm=distillation algorithm.kl_in=reward algorithm.kl_coef=1", "ignores rewards"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(settings, message):
    with pytest.raises(RolloutError, match=message):
        load_config("train", TrainConfig, settings.split())


@pytest.mark.thorough
def test_both_are_checked_and_recorded_before_a_model_loads(tiny, tmp_path):
    job = [*tiny_job(tiny, tmp_path / "data.jsonl"), "algorithm=ppo", "algorithm.kl_coef=0.1"]
    save_classifier(tiny("llama"), tmp_path / "one")
    save_classifier(tiny("llama"), tmp_path / "two", labels=2)
    refusals = {
        f"reference.path={tiny()}": "reference.path=.* no tokenizer",
        f"reference.path={tmp_path / 'one'}": "Use a causal language model",
        f"critic.path={tiny(tokenizer=True, max_position_embeddings=12)}": "critic.path=.* at most 12 tokens",
        f"critic.path={tmp_path / 'two'}": "2 labels",
        f"critic.path={tmp_path / 'absent'}": "critic.path=.*absent cannot be used",
    }
    for setting, message in refusals.items():
        with pytest.raises(RolloutError, match=message):
            prepare(load_config("train", TrainConfig, [*job, setting]))

    def record(reference, critic):
        settings = [
            *job,
            f"reference.path={reference}",
            f"critic.path={critic}",
            f"output_dir={tmp_path / 'run'}",
        ]
        return Record.of_job(*prepare(load_config("train", TrainConfig, settings)))

    plain, other = tiny(tokenizer=True), tiny("llama", seed=1, tokenizer=True)
    changes = record(other, other).changes_since(record(plain, tmp_path / "one").content)
    fits = {change.setting: change.fits_the_checkpoint for change in changes}
    assert fits["reference.weights"] and not fits["critic.weights"]
