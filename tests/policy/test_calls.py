"""`Policy`'s training calls, on one rank in this process."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rollout import Engine, Policy, RolloutError, SamplingParams, TokenSequence
from tests.models import VOCAB, load_reference
from tests.policy.plain import (
    SETTINGS,
    assert_steps_on_plain_gradient,
    make_calls,
    own_loss,
    pairwise,
    random_sequences,
    saved_weights,
    scores,
)
from tests.training.conftest import groups_from

PLAIN_STEP = [f"{key}={value}".replace(" ", "") for key, value in SETTINGS.items()]


@pytest.fixture(scope="module")
def sequences(tiny):
    return random_sequences(load_reference(tiny()))


def state(policy, folder):
    policy.save(folder)
    return {str(path.relative_to(folder)): load_file(path) for path in folder.rglob("*.safetensors")}


@pytest.mark.parametrize("loss", ["cross_entropy", "clipped", "cispo", "sapo", "dppo", own_loss])
def test_a_batch_in_several_calls_has_the_plain_gradient(build, tiny, tmp_path, sequences, loss):
    policy = build(*PLAIN_STEP)
    calls = [(sequences[:1], loss), ([], loss), (sequences[1:7], loss), (sequences[7:], loss)]
    make_calls(policy, calls)
    metrics = assert_steps_on_plain_gradient(policy, tiny(), calls, tmp_path)
    assert metrics["train/tokens"] == sum(each.loss_mask.sum() for each in sequences)


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (1, 0, 4, 3, 2), (3, 2, 0, 1, 4)])
def test_means_and_sums_add_up_in_any_order(build, tiny, tmp_path, sequences, order):
    weighted = [replace(each, weights=np.linspace(-0.1, 0.2, len(each.token_ids))) for each in sequences]
    calls = [
        (sequences[:3], "clipped"),
        (sequences[2:6], pairwise),
        (weighted[:2], "cross_entropy"),
        ([weighted[5], sequences[6]], "clipped"),
        (sequences[4:], "cross_entropy"),
    ]
    policy = build(*PLAIN_STEP)
    make_calls(policy, [calls[place] for place in order])
    assert_steps_on_plain_gradient(policy, tiny(), calls, tmp_path)


def test_logprobs_are_those_of_each_sequences_targets_at_its_temperature(build, tiny, sequences):
    given = [replace(each, temperature=[None, 0.5, 2][place % 3]) for place, each in enumerate(sequences)]
    model, policy = load_reference(tiny()), build()
    expected = [scores(model, each)[0].detach() for each in given]
    given.insert(2, TokenSequence([5, 6], [False, False]))
    expected.insert(2, torch.empty(0))
    torch.testing.assert_close(policy.logprobs(given), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(policy.forward_backward(given, "clipped"), expected, atol=1e-4, rtol=0)
    at_1 = torch.cat([scores(model, each)[0] for each in sequences])
    assert policy.evaluate(given, "cross_entropy")["loss"] == pytest.approx(-at_1.mean().item(), rel=1e-5)


@pytest.mark.thorough
def test_samples_of_a_grammar_pass_the_guard_and_train_only_their_free_tokens(build, tiny, tmp_path):
    folder = tiny(tokenizer=True)
    grammars = ['start: "ab" <[^40]>* "c"', 'start: "forced"']
    with Engine(folder, device="cpu") as engine:
        groups = engine.generate(
            [[5, 6]] * 2, [SamplingParams(max_tokens=9, seed=0, grammar=each) for each in grammars]
        )
    sequences = [TokenSequence.from_sample([5, 6], group.samples[0], advantages=1) for group in groups]
    assert 0 < sequences[0].target_count <= 7 and sequences[1].target_count == 0
    policy = build(*PLAIN_STEP)
    policy.forward_backward(sequences, "clipped")
    metrics = assert_steps_on_plain_gradient(policy, tiny(), [(sequences[:1], "clipped")], tmp_path)
    assert metrics["mismatch/logprob_abs_max"] < 1e-4


def test_a_second_step_on_the_same_samples_is_clipped_against_their_sampler(build, tiny):
    sequences = [
        TokenSequence.from_sample(group.prompt_ids, sample, advantages=1)
        for group in groups_from(load_reference(tiny()))
        for sample in group.samples
    ]
    policy, clipped = build(), []
    for _ in range(2):
        policy.forward_backward(sequences, "clipped")
        clipped.append(policy.optim_step()["train/clip_fraction"])
    assert clipped[0] == 0 and clipped[1] > 0.5


@pytest.mark.parametrize(("failure", "is_sharded"), [("loss", True), ("backward", True), ("backward", False)])
def test_a_call_that_fails_midway_leaves_the_earlier_gradient(
    build, tiny, tmp_path, monkeypatch, sequences, failure, is_sharded
):
    monkeypatch.setattr("rollout.training.networks._needs_fsdp", lambda: is_sharded)
    policy, passes = build(*PLAIN_STEP), []

    def fail_later(*_):
        passes.append(None)
        if len(passes) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def failing_loss(batch):
        return batch.logprobs / (len(batch.sample_lengths) != 2)

    policy.forward_backward(sequences[:4], "clipped")
    if failure == "backward":
        network = policy.trainer.network
        if is_sharded and not hasattr(network, "reset_iter_state"):
            pytest.skip("this torch's FSDP cannot go on after a failed pass")
        network.model.model.layers[0].mlp.register_full_backward_hook(fail_later)
    with pytest.raises(RolloutError, match="NaN or infinity" if failure == "loss" else "out of GPU memory"):
        policy.forward_backward(sequences, failing_loss if failure == "loss" else "cross_entropy")
    policy.forward_backward(sequences[4:], "clipped")
    assert_steps_on_plain_gradient(policy, tiny(), [(sequences, "clipped")], tmp_path)


def test_failed_steps_transactions_and_loads_change_nothing(build, tmp_path, sequences):
    policy = build()

    def step(learning_rate=None):
        policy.forward_backward(sequences, "cross_entropy")
        return policy.optim_step(learning_rate)

    policy.save(tmp_path / "damaged")
    for path in (tmp_path / "damaged/optimizer").glob("*.safetensors"):
        os.truncate(path, 1000)
    step()
    before = state(policy, tmp_path / "before")
    with pytest.raises(RolloutError, match="diverge"):
        step(1e38)
    with pytest.raises(KeyboardInterrupt), policy.transaction():
        step()
        with pytest.raises(RolloutError, match="save after its block"):
            policy.save(tmp_path / "early")
        raise KeyboardInterrupt
    with pytest.raises(RolloutError, match="all of its steps are undone"), policy.transaction():
        step()
        with pytest.raises(RolloutError, match="diverge"):
            step(1e38)
    with pytest.raises(RolloutError, match="optimizer"):
        policy.load(tmp_path / "damaged")
    with pytest.raises(RolloutError, match="no gradient to step on"):
        policy.optim_step()
    assert policy.version == 1
    torch.testing.assert_close(state(policy, tmp_path / "after"), before, atol=0, rtol=0)

    expected = step()
    policy.load(tmp_path / "before")
    assert policy.version == 1
    assert step() == pytest.approx(expected, rel=1e-5)


def test_a_critics_step_that_may_be_undone_is_not_saved(build, tmp_path, sequences):
    policy = build("algorithm=ppo")
    with policy.transaction():
        policy.forward_backward([each.with_columns(returns=1, old_values=0) for each in sequences], "value")
        assert policy.optim_step()["critic/loss"] == pytest.approx(0.5)
        with pytest.raises(RolloutError, match="save after its block"):
            policy.save(tmp_path)
    assert torch.cat(policy.logprobs(sequences, "critic")).mean() > 0


def test_a_save_replaces_only_an_earlier_save(build, tiny, tmp_path, sequences):
    policy, folder = build(), tmp_path / "new/latest"
    policy.save(folder)
    (folder / "notes.txt").write_text("mine")
    policy.forward_backward(sequences, "cross_entropy")
    policy.optim_step()
    weights = saved_weights(policy, folder)
    torch.testing.assert_close(weights, {name: each.cpu() for name, each in policy.named_weights()})
    assert (folder / "notes.txt").read_text() == "mine"
    with pytest.raises(RolloutError, match="holds no optimizer state"):
        policy.load(folder)
    for other, message in [(tiny(), "started from"), (tiny("llama"), "which no earlier save wrote")]:
        files = {path: path.read_bytes() for path in other.iterdir()}
        with pytest.raises(RolloutError, match=message):
            policy.save(other)
        assert {path: path.read_bytes() for path in other.iterdir()} == files


def test_bad_calls_are_refused_by_name_and_add_nothing(build, tiny, tmp_path, sequences):
    policy, bare = build(*PLAIN_STEP), TokenSequence([5, 6], [0, 1])
    policy.forward_backward(sequences, "clipped")
    refusals = {
        "not a TokenSequence": lambda: policy.logprobs(bare),
        "Sequence 1 is a list": lambda: policy.logprobs([bare, [5, 6]]),
        f"ids from 5 to {VOCAB}": lambda: policy.logprobs([TokenSequence([5, VOCAB], [0, 1])]),
        "ids from -100": lambda: policy.logprobs([TokenSequence([5, -100], [0, 1])]),
        "reads at most 512": lambda: policy.logprobs([TokenSequence([5] * 600, [0] + [1] * 599)]),
        "has no reference": lambda: policy.logprobs([bare], "reference"),
        "has no critic": lambda: policy.forward_backward([bare], "value"),
        "needs advantages": lambda: policy.forward_backward([bare], "clipped"),
        "one of clipped.*cross_entropy.*not 'ppo'": lambda: policy.forward_backward([bare], "ppo"),
        r"function\(sequences, logprobs\)": lambda: policy.forward_backward_custom([bare], lambda one: one),
        "tensor of one number": lambda: policy.forward_backward_custom([bare], lambda _, found: found),
        "no gradient": lambda: policy.forward_backward_custom([bare], lambda *_: torch.ones(())),
        "not finite": lambda: policy.forward_backward_custom([bare], lambda _, found: found[0].log()),
        "learning_rate must be": lambda: policy.optim_step(-1),
    }
    for message, call in refusals.items():
        with pytest.raises(RolloutError, match=message):
            call()
    assert_steps_on_plain_gradient(policy, tiny(), [(sequences, "clipped")], tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss_mask": [1, 1, 1]}, "nothing predicts the first"),
        ({"loss_mask": [0, 1]}, "equally long"),
        ({"loss_mask": [0, 0.5, 1]}, "other numbers as weights"),
        ({"token_ids": [1.5, 2, 3]}, "must hold integers"),
        ({"token_ids": "abc"}, "must hold integers"),
        ({"advantages": [1.0] * 4}, "each of the 2 targets, or one for each of the 3 tokens"),
        ({"advantages": float("nan")}, "must be finite"),
        ({"weights": 1e300}, "must be finite"),
        ({"temperature": 0}, "temperature"),
    ],
)
def test_a_sequence_refuses_what_it_cannot_mean(fields, message):
    with pytest.raises(RolloutError, match=message):
        TokenSequence(**{"token_ids": [1, 2, 3], "loss_mask": [0, 1, 1]} | fields)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"worker": 2}, "Did you mean workers"),
        ({"data.train": "a.jsonl"}, "Only `rollout train` reads data.train"),
        ({"algorithm.epochs_per_step": 2}, "Only the loop"),
        ({"trainer.class_path": "builtins.dict"}, "subclass of rollout.Trainer"),
        ({"trainer.class_path": "rollout.Trainer"}, "lacks the methods"),
        ({"trainer.routing_replay": True}, "has no experts"),
        (["workers=2"], "must be a dict"),
    ],
)
def test_bad_settings_are_refused_before_ray_starts(tiny, monkeypatch, settings, message):
    monkeypatch.delattr("ray.init")
    with pytest.raises(RolloutError, match=message):
        Policy(tiny(), settings)


def test_a_users_trainer_gets_a_critic_a_reference_and_a_teacher(build, tiny, tmp_path):
    settings = ["algorithm=ppo", "algorithm.kl_coef=0.1", "algorithm.teacher_coef=0.1"]
    settings += [f"teacher.path={tiny('llama')}", "algorithm.epochs_per_step=2"]
    own, built_in = build(*settings, "trainer.class_path=tests.policy.plain.PlainTrainer"), build(*settings)
    groups = groups_from(load_reference(tiny()))
    assert own.train(groups) == pytest.approx(built_in.train(groups), rel=1e-3, abs=1e-4)
    own.save(tmp_path)
    assert (tmp_path / "critic").is_dir()
    with pytest.raises(ZeroDivisionError), own.transaction():
        own.train(groups_from(load_reference(tmp_path)))
        raise ZeroDivisionError
    with pytest.raises(RolloutError, match="has no rollback"):
        own.save(tmp_path)
