"""A user's own loss and advantage."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rollout import RolloutError
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare
from rollout.controller.planning import plan_step
from rollout.episodes.episode import Verdict
from tests.jobs import tiny_job
from tests.models import load_reference
from tests.training.conftest import SpreadPolicy, groups_from
from tests.training.formulas import scored

EXAMPLE = Path(__file__).parents[2] / "examples/own_loss.py"
EPOCHS = ["algorithm.updates_per_step=2", "algorithm.epochs_per_step=2"]


def write(folder, kind, source):
    (folder / "mine.py").write_text(f"import torch\n\n{source}\n")
    return f"algorithm.{kind}={folder}/mine.py:mine"


def weights_of(trainer):
    return {name: tensor.to("cpu", copy=True) for name, tensor in trainer.named_weights()}


def test_a_copy_of_the_built_in_loss_gives_the_same_weights(build, tiny):
    groups = groups_from(load_reference(tiny()))
    settings = [*EPOCHS, "algorithm.kl_coef=0.1", "algorithm.entropy_coef=0.01"]
    settings += ["trainer.eps=1e-6"]  # or Adam makes a step of the rounding in a gradient near zero
    built_in = build(*settings, "algorithm.clip_low=0.1", "algorithm.clip_high=0.1")
    own = build(*settings, f"algorithm.loss={EXAMPLE}:clipped", "algorithm.options.clip=0.1")
    expected, found = built_in.train(groups), own.train(groups)
    assert found["loss/clipped"] == expected["train/clip_fraction"] > 0
    torch.testing.assert_close(weights_of(own), weights_of(built_in))


def test_a_loss_may_change_its_inputs_and_use_the_reference_and_the_entropies(build, tiny, tmp_path):
    source = """def mine(batch):
    batch.old_logprobs.zero_()
    moved = (batch.logprobs - batch.reference_logprobs).abs().max()
    return -batch.entropies, {"step": batch.step, "moved": moved}"""
    trainer = build(*EPOCHS, write(tmp_path, "loss", source), "algorithm.keep_reference=true")
    metrics = trainer.train(groups_from(load_reference(tiny())))
    assert metrics["mismatch/logprob_abs_max"] < 1e-3
    assert metrics["loss/step"] == 1
    assert metrics["loss/moved"] > 0


def test_an_advantage_sees_the_whole_step_and_each_reward(tmp_path):
    source = """def mine(batch, scale):
    form = batch.named_rewards["form"].nan_to_num(9)
    return (batch.rewards - batch.rewards.mean()) * scale + form, {"length": batch.lengths}"""
    settings = [
        write(tmp_path, "advantage", source),
        "algorithm.options.scale=2",
        "algorithm.updates_per_step=2",
    ]
    groups = [
        [scored(0.0, 2, {"form": Verdict(0.5)}), scored(1.0, 4)],
        [scored(5.0, 3, {"form": Verdict(0)})],
    ]
    minibatches, _, metrics = plan_step(groups, load_config("train", TrainConfig, settings).algorithm, 1)
    found = [[set(sequence.advantages) for sequence in minibatch] for minibatch in minibatches]
    assert found == [[{-3.5}, {7}], [{6}]]
    assert metrics == {"advantage/length": 3}


def test_an_advantage_sees_each_samples_row_and_text(tmp_path):
    source = """def mine(batch):
    pairs = zip(batch.rows, batch.texts)
    return batch.rewards.new_tensor([row.pop("level") * len(text) for row, text in pairs])"""
    config = load_config("train", TrainConfig, [write(tmp_path, "advantage", source)]).algorithm
    easy, hard, found = {"level": 1}, {"level": 5}, []
    groups = [
        [scored(0.0, row=easy, text="a"), scored(1.0, row=easy, text="abc")],
        [scored(0.0, row=hard, text="ab")],
    ]
    plan_step(groups, config, 1, on_advantage=lambda episode, own: found.append((episode.text, own)))
    assert sorted(found) == [("a", 1), ("ab", 10), ("abc", 3)]
    assert (easy, hard) == ({"level": 1}, {"level": 5})


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("loss", "def mine(logprobs, old):\n  pass", r"line 3\) takes \(logprobs, old\).*LossInputs"),
        ("loss", "def mine():\n  pass", r"line 3\) takes \(\)"),
        ("loss", "def mine(b):\n  return b.logprobs.mean()", r"line 3\) returned a tensor of shape \[\]"),
        ("loss", "def mine(b):\n  return b.logprobs[None]", r"shape \[1, 5\].*each token"),
        ("loss", "def mine(b):\n  b.logprobs", r"line 3\) returned None"),
        ("loss", "def mine(b):\n  return b.logprobs.log()", r"line 3\) returned NaN or infinity for 5 of 5"),
        ("loss", "def mine(b):\n  x = 1\n  return b.log_probs", r"AttributeError.*\(mine.py, line 5\)"),
        ("loss", "def mine(b):\n  return b.old_logprobs", r"line 3\) has no gradient: it must depend"),
        ("loss", "def mine(b):\n  return b.logprobs.exp().mul_(2)", r"line 3\) has no gradient.*inplace"),
        ("loss", "def mine(b):\n  return (b.ratios() - 1).sqrt()", r"line 3\) is finite, but its gradient"),
        ("loss", "def mine(b):\n  return b.logprobs, {'a': 'b'}", r"returned 'b' as its metric 'a'"),
        ("loss", "def mine(b):\n  return b.logprobs - b.teacher_logprobs", r"TypeError.*line 4"),
        ("loss", "def mine(b)\n  pass", r"not valid Python.*line 3"),
        ("loss", "import absent_package", r"did not load: ModuleNotFoundError.*line 3"),
        ("advantage", "def mine(b):\n  return b.rewards.tolist()", r"line 3\) returned \[0.0.*each sample"),
        ("advantage", "def mine(b):\n  return b.rewards / b.group_std(b.rewards)", r"line 3\) returned NaN"),
        (
            "advantage",
            "def mine(b):\n  return b.named_rewards['right']",
            r"KeyError: 'right' \(mine.py, line 4",
        ),
    ],
)
def test_a_bad_hook_is_refused_before_a_model_loads(tiny, tmp_path, kind, source, message):
    settings = [*tiny_job(tiny, tmp_path / "data.jsonl"), write(tmp_path, kind, source)]
    with pytest.raises(RolloutError, match=message):
        prepare(load_config("train", TrainConfig, settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm.loss=grpo", "one of clipped, cispo, sapo, dppo, cross_entropy, or FILE.py:FUNCTION"),
        ("algorithm.advantage=rloo", "one of standardised, centred, leave_one_out"),
        ("algorithm=sapo algorithm.options.tau_pos=2", "has tau_pos.*They take: tau_positive, tau_negative"),
        ("algorithm=sapo algorithm.options.tau_positive=0", "tau_positive must be a number"),
        ("algorithm=dppo algorithm.options.divergence=js", "divergence must be one of tv, kl"),
        ("algorithm.loss=dppo", "already against the rollout's"),
        ("algorithm.importance=token_mask algorithm.importance_cap=null", "need algorithm.importance_cap"),
        ("algorithm.overlong_buffer=9", "last part of sampling.max_tokens"),
        ("algorithm.overlong_penalty=0.5", "needs algorithm.overlong_buffer"),
        ("algorithm=dapo algorithm.dynamic_sampling_reward=acc", "not among the rewards: gsm8k"),
        ("algorithm.dynamic_sampling_reward=gsm8k", "needs algorithm.dynamic_sampling"),
        ("algorithm=distillation", "needs a teacher"),
        ("algorithm.advantage=none", "ignores rewards"),
        ("teacher.path=a/b", "Nothing would learn from teacher.path"),
        ("trainer.betas=[0.9]", "two numbers"),
        ("trainer.min_lr_ratio=0.1", "needs trainer.lr_schedule"),
        ("checkpoint.best=reward/mean", "must name a validation metric"),
    ],
)
def test_settings_that_would_do_nothing_or_harm_are_refused(tiny, tmp_path, settings, message):
    with pytest.raises(RolloutError, match=message):
        prepare(
            load_config("train", TrainConfig, [*tiny_job(tiny, tmp_path / "data.jsonl"), *settings.split()])
        )


LATE_FAILURE = """calls = []
def mine(batch):
    calls.append(1)
    if len(calls) == 3 and torch.distributed.get_rank() == 1:
        raise ValueError("late")
    return -batch.ratios() * batch.advantages, {f"rank{torch.distributed.get_rank()}": 2}"""


def fail_once_on_one_rank(rank, folder, settings, groups):
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    trainer = SpreadPolicy(settings)
    before = weights_of(trainer)
    with pytest.raises(RolloutError, match=r"raised ValueError: late \(mine.py, line 7\)"):
        trainer.train(groups)
    torch.testing.assert_close(weights_of(trainer), before, atol=0, rtol=0)
    (folder / f"{rank}.json").write_text(json.dumps(trainer.train(groups)))


@pytest.mark.thorough
def test_a_loss_that_fails_on_one_rank_is_undone_on_all(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    settings = [f"model.path={tiny()}", "device=cpu", *EPOCHS, write(tmp_path, "loss", LATE_FAILURE)]
    groups = groups_from(load_reference(tiny()))
    torch.multiprocessing.spawn(fail_once_on_one_rank, (tmp_path, settings, groups), nprocs=2)
    metrics = json.loads((tmp_path / "0.json").read_text())
    assert metrics["loss/rank0"] == metrics["loss/rank1"] == 2
