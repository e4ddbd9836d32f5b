"""An episode that forks is one sample, and its gradient is that of its calls, taken one by one."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rollout import RolloutError, Sample, TokenSequence
from rollout.controller.learning import learn, with_gae
from rollout.controller.planning import plan_step
from rollout.episodes.episode import Episode, Score
from rollout.policy.batches import deal_out
from rollout.training.batch_loss import BatchLoss, LossSpec
from rollout.training.micro_batches import collate, pack
from tests.models import load_reference, random_prompts, reference_logprobs
from tests.training.conftest import SpreadPolicy
from tests.training.formulas import algorithm
from tests.training.test_gradients import FAMILIES, eager_reference, kept_gradients

SETTINGS = ["trainer.max_grad_norm=1e9", "algorithm.advantage=centred", "algorithm.updates_per_step=1"]
REWARDS = [1.0, 0.25, 0.0]


@dataclass(frozen=True)
class Asked:
    prompt: list[int]
    reply: list[int]


def forking_calls(prompt, seed, size):
    """A main line, with a helper in between, two forks off it, a fork of a fork, a retry and a summary."""
    rng = random.Random(seed)

    def text():
        return random_prompts([rng.randint(1, size)], rng.random())[0]

    def after(call):
        return Asked(call.prompt + call.reply + text(), text())

    first = Asked(prompt, text())
    helper, second = Asked(text(), text()), after(first)
    third, fork = after(second), after(first)
    deeper = [after(fork), after(fork), after(second)]
    return [first, helper, second, third, fork, *deeper, first, Asked(prompt[:-1] + text(), text())]


def episode_of(calls, reward, model=None, finish_reason="stop", max_tokens=12):
    episode = Episode(is_agent=True, is_multi_turn=True, ending="finished", score=Score(reward, {}))
    for call in calls:
        count = len(call.reply)
        logprobs = reference_logprobs(model, call.prompt, call.reply).tolist() if model else [-1.0] * count
        reply = Sample(call.reply, logprobs, [0] * count, "", finish_reason)
        episode = episode.after_call(call.prompt, reply, [{"role": "assistant", "content": ""}], max_tokens)
    return episode


def group_of(size):
    [prompt] = random_prompts([2 * size])
    return [forking_calls(prompt, 0, size), [Asked(prompt, [7, 8])], forking_calls(prompt, 1, size)[:5]]


def plain_gradients(model, group, loss_of):
    """`loss_of` gets each episode's log-probs and advantage."""
    episodes = []
    for calls in group:
        parts = []
        for call in calls:
            logits = model(torch.tensor([call.prompt + call.reply[:-1]])).logits[0, len(call.prompt) - 1 :]
            parts.append(logits.log_softmax(-1)[range(len(logits)), call.reply])
        episodes.append(torch.cat(parts))
    loss = loss_of(episodes, [reward - np.mean(REWARDS) for reward in REWARDS])
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def by_average(average):
    def loss_of(episodes, advantages):
        total = sum(map(len, episodes))
        return sum(
            -advantage
            * (own - own.detach()).exp().sum()
            / {"tokens": total, "samples": 3 * len(own), "max_tokens": 3 * 12}[average]
            for own, advantage in zip(episodes, advantages, strict=True)
        )

    return loss_of


def trained(trainer, episodes, loss=None):
    gradients = kept_gradients(trainer)
    minibatches, rewards, _ = plan_step([episodes], trainer.config.algorithm, 1)
    return learn(trainer, minibatches, rewards, loss), gradients


def check_against_plain(trainer, model, group, loss_of, loss=None):
    episodes = [episode_of(*each, model) for each in zip(group, REWARDS, strict=True)]
    metrics, found = trained(trainer, episodes, loss)
    expected_loss, expected = plain_gradients(model, group, loss_of)
    assert metrics["mismatch/logprob_abs_max"] < 1e-4
    assert metrics["train/tokens"] == sum(len(call.reply) for calls in group for call in calls)
    assert metrics["train/loss"] == pytest.approx(expected_loss, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("average", "tokens"), [("tokens", "null"), ("samples", 30), ("max_tokens", 60)])
def test_each_average_counts_an_episode_once(build, tiny, average, tokens):
    trainer = build(*SETTINGS, f"algorithm.average={average}", f"trainer.micro_batch_tokens={tokens}")
    check_against_plain(trainer, load_reference(tiny()), group_of(4), by_average(average))


@pytest.mark.thorough
@pytest.mark.parametrize("architecture", ["mistral", "gpt_oss", "qwen2", "qwen3_next", "qwen3_5"])
def test_forks_with_windows_sinks_and_recurrent_layers(build, tiny, architecture):
    folder = tiny(architecture, **FAMILIES[architecture])
    trainer = build(
        *SETTINGS, f"model.path={folder}", "algorithm.average=samples", "trainer.micro_batch_tokens=9999"
    )
    check_against_plain(trainer, eager_reference(folder), group_of(20), by_average("samples"))


@pytest.mark.thorough
def test_forks_on_the_fused_layers(build, tiny, fused_dtype):
    if fused_dtype != "float32":
        pytest.skip("compares in float32; the kernels' own test has branches on a GPU")
    folder = tiny(num_hidden_layers=1)
    trainer = build(
        *SETTINGS, f"model.path={folder}", "algorithm.average=samples", "trainer.micro_batch_tokens=null"
    )
    assert trainer.trainer.network.is_fused
    check_against_plain(trainer, load_reference(folder), group_of(3), by_average("samples"))


def whole_sample_loss(batch):
    return batch.advantages * batch.sample_mean(batch.logprobs) ** 2 * batch.sample_mean(batch.logprobs + 5)


def plain_whole_sample_loss(episodes, advantages):
    pairs = zip(episodes, advantages, strict=True)
    return sum(advantage * own.mean() ** 2 * (own.mean() + 5) for own, advantage in pairs) / 3 / 100


def test_a_loss_sees_a_whole_episode_though_it_spans_micro_batches(build, tiny):
    trainer = build(*SETTINGS, "algorithm.average=samples", "trainer.micro_batch_tokens=30")
    model, loss = load_reference(tiny()), lambda batch: whole_sample_loss(batch) / 100
    check_against_plain(trainer, model, group_of(4), plain_whole_sample_loss, loss)


def train_as_one_of_two(rank, folder, model_folder):
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    settings = [f"model.path={model_folder}", "algorithm=gspo", "trainer.micro_batch_tokens=40", *SETTINGS]
    group = group_of(4)
    group[2] = group[2][:1]  # so that one rank has nothing to preview
    check_against_plain(SpreadPolicy(settings), load_reference(model_folder), group, by_average("samples"))
    dist.destroy_process_group()


@pytest.mark.thorough
def test_a_ratio_by_sample_on_two_ranks(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_as_one_of_two, (tmp_path, tiny()), nprocs=2)


def test_a_ratio_by_sample_is_clipped_by_the_whole_episode():
    """Alone, each of the two sequences would be clipped."""
    sequences = [
        TokenSequence([1, 2], [0, 1], episode=0, old_logprobs=-2, advantages=1),
        TokenSequence([1, 3, 4], [0, 1, 1], episode=0, old_logprobs=-2, advantages=1),
    ]
    given = sequences, [1, 1], LossSpec("clipped", 1, 0), algorithm("gspo"), torch.device("cpu")
    logprobs = torch.tensor([-1, -2.5, -2.5], requires_grad=True)
    BatchLoss(*given)([0, 1], logprobs, torch.zeros(3)).backward()
    assert logprobs.grad.tolist() == pytest.approx([-1] * 3)

    loss = BatchLoss(*given)  # of a trainer that splits them
    loss([0], logprobs[:1], torch.zeros(1))
    with pytest.raises(RolloutError, match="only some sequences of an episode"):
        loss.result()


def test_the_critics_advantages_follow_the_calls_across_sequences(build):
    trainer = build("algorithm=ppo", "algorithm.gamma=0.5", "algorithm.gae_lambda=1")
    calls = [Asked([1], [2, 3]), Asked([9], [8]), Asked([1, 2, 3, 4], [5])]
    [sequences, *_], rewards, _ = plan_step([[episode_of(calls, 8.0)]], trainer.config.algorithm, 1)
    main, helper = with_gae(trainer, sequences, rewards, trainer.config.algorithm)[0]
    assert [*main.returns, *helper.returns] == pytest.approx([1, 2, 8, 4])


def test_an_episode_stays_in_one_minibatch_and_on_one_rank():
    groups = [[episode_of(forking_calls([n, 1], n + seed, 3), seed) for seed in range(3)] for n in range(3)]
    minibatches, *_ = plan_step(groups, algorithm("grpo", updates_per_step=2), 1)
    homes = {
        (minibatch[place].episode, update, rank)
        for update, minibatch in enumerate(minibatches)
        for rank, places in enumerate(deal_out(minibatch, 4))
        for place in places
    }
    assert len(homes) == 9


def test_limits_and_grammars_count_by_call():
    calls = [Asked([1], [2] * 10), Asked([3], [4] * 3)]
    group = [episode_of(calls, 1.0), episode_of(calls[1:], 1.0), episode_of(calls, 1.0, None, "length")]
    config = algorithm("grpo", overlong_buffer=4, overlong_penalty=1)
    assert plan_step([group], config, 1)[1] == [0.5, 0.5, 1, 0, 0]
    assert plan_step([group], replace(config, mask_truncated=True), 1)[1] == [0.5, 0.5, 1]
    assert not episode_of([], 1.0).is_trainable

    episode = Episode()
    for prompt, constrained in ([1], [0]), ([1, 5, 6, 7], [1]), ([2], [0, 1]):
        reply = Sample([5, 6], [-1.0, -2.0], [0, 0], "", "stop", constrained_at=constrained)
        episode = episode.after_call(prompt, reply, [{"role": "assistant", "content": ""}], 9)
    [sequence] = episode.sequences
    assert (sequence.target_places.tolist(), sequence.logprobs.tolist()) == ([2, 4], [-2, -1])


def test_each_call_keeps_the_experts_that_it_was_drawn_with():
    episode = Episode()
    for number, prompt in enumerate([[1, 2], [1, 2, 3, 4], [1, 2, 3, 5]]):
        reply = Sample([3], [-1.0], [0], "", "stop", experts=np.full((len(prompt), 1, 1), number))
        episode = episode.after_call(prompt, reply, [{"role": "assistant", "content": ""}], 9)
    assert [each.experts.ravel().tolist() for each in episode.sequences] == [[0, 0, 1, 1], [2] * 4]


@pytest.mark.parametrize("seed", range(4))
def test_a_row_holds_each_prefix_once_or_as_trunks_that_fit_the_budget(seed):
    group = [episode_of(forking_calls([1] * 9, seed + each, 9), each) for each in range(0, 40, 10)]
    [sequences], *_ = plan_step([group], algorithm("grpo", updates_per_step=1), 1)
    inputs = [tuple(each.token_ids[: each.input_length]) for each in sequences]
    prefixes = {tokens[:end] for tokens in inputs for end in range(1, len(tokens) + 1)}
    tree, trunks = (collate(sequences, "cpu", is_fused=is_fused) for is_fused in (False, True))
    assert len(prefixes) == len(tree.input_ids) <= len(trunks.input_ids) < 0.7 * sum(map(len, inputs))
    for batch in tree, trunks:
        seen = {tuple(batch.input_ids[places].tolist()) for places in batch.packing.contexts}
        assert {tokens[:end] for tokens in seen for end in range(1, len(tokens) + 1)} == prefixes
    for is_fused, cost in (True, 0), (False, 0.25):
        packs = pack(sequences, range(len(sequences)), 100, cost, is_fused)
        assert len(packs) < len(pack(sequences, range(len(sequences)), 100))
        for places in packs:
            packing = collate([sequences[place] for place in places], "cpu", is_fused=is_fused).packing
            assert sum(len(own) + cost * len(prefix) for prefix, own in packing.runs) <= 100
