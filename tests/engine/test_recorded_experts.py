"""The experts that the engine records, against those that transformers' routers choose."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout import Engine, RolloutError, SamplingParams
from rollout.controller.open_groups import OpenGroups
from rollout.controller.stored_groups import read_groups, write_groups
from rollout.data.examples import Example
from rollout.data.prompts import Problem
from rollout.episodes.episode import Episode
from tests.engine.test_architectures import poisoned
from tests.models import load_reference, random_prompts, run_to_end

PARAMS = SamplingParams(n=3, max_tokens=30, ignore_eos=True, seed=0)


@torch.no_grad()
def routers_choices(reference, token_ids):
    logits = reference(torch.tensor([token_ids[:-1]]), output_router_logits=True).router_logits
    return torch.stack(logits, dim=1).topk(reference.config.num_experts_per_tok).indices.sort().values.numpy()


def share_equal(reference, groups):
    return np.concatenate(
        [
            np.sort(sample.experts) == routers_choices(reference, group.prompt_ids + sample.token_ids)
            for group in groups
            for sample in group.samples
        ]
    ).mean()


@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen3_next", "gpt_oss"])
@pytest.mark.thorough
def test_every_token_has_its_experts_cached_or_not(tiny, device, architecture):
    options = {"prefill_chunk_tokens": 48, "max_batch_size": 16, "speculation": 2}
    with poisoned(tiny(architecture), device, record_experts=True, **options) as engine:
        groups = engine.generate([*random_prompts([1, 17, 70]), [5, 6] * 9], PARAMS)
        next_turn = groups[2].prompt_ids + groups[2].samples[0].token_ids + [1]
        groups += engine.generate([groups[2].prompt_ids, next_turn], PARAMS)
        assert engine.counters.cached_tokens >= 2 * 64
    # In bf16, rounding moves some close choices. Another token's experts would agree in about a third.
    assert share_equal(load_reference(tiny(architecture)), groups) >= (1 if device == "cpu" else 0.9)


def test_preemption_and_accepted_drafts_lose_none(tiny):
    options = {"kv_cache_tokens": 128, "max_model_len": 128, "speculation": 4}
    engine = poisoned(tiny("qwen3_moe"), record_experts=True, **options)
    groups = engine.generate([[5, 6] * 9, [7] * 20], replace(PARAMS, temperature=0, max_tokens=60))
    assert engine.counters.preemptions > 0
    assert engine.counters.accepted_tokens > 0
    assert share_equal(load_reference(tiny("qwen3_moe")), groups) == 1


@pytest.mark.parametrize("pause", ["sleep", "abort"])
def test_tokens_keep_the_experts_of_the_weights_that_drew_them(tiny, pause):
    old, new = (load_reference(tiny("qwen3_moe", seed=seed)) for seed in (0, 1))
    engine, [prompt] = poisoned(tiny("qwen3_moe"), record_experts=True), random_prompts([20])
    request = engine.submit(prompt, PARAMS)
    for _ in range(10):
        engine.step()
    if pause == "abort":
        engine.abort(request)
        begun = engine.step()[request].samples
    engine.sleep(2)
    engine.wake_up()
    engine.update_weights(new.named_parameters())
    if pause == "abort":
        with pytest.raises(RolloutError, match="experts must be an array of shape"):
            engine.submit(prompt[1:], PARAMS, begun=begun)
        request = engine.submit(prompt, PARAMS, begun=begun)
    for sample in run_to_end(engine)[request].samples:
        cut = len(prompt) + sample.weight_versions.count(0) - 1
        assert len(prompt) < cut < len(sample.experts)
        before, after = (routers_choices(model, prompt + sample.token_ids) for model in (old, new))
        assert np.array_equal(np.sort(sample.experts), np.concatenate([before[:cut], after[cut:]]))


def test_an_episode_keeps_them_through_turns_and_a_checkpoint(tiny, tmp_path):
    engine, [prompt] = Engine(tiny("qwen3_moe"), device="cpu", record_experts=True), random_prompts([20])
    one = replace(PARAMS, n=1, max_tokens=5)
    [first] = engine.generate([prompt], one)[0].samples
    episode = Episode(prompt_ids=prompt, max_tokens=100, is_multi_turn=True).after_drawing(
        replace(first, finish_reason="stop")
    )
    episode = episode.after_observing([], [1, 2, 3])
    engine.update_weights(load_reference(tiny("qwen3_moe", seed=1)).named_parameters())
    [second] = engine.generate([episode.context()], one)[0].samples
    episode = episode.after_drawing(replace(second, finish_reason="abort"))
    assert np.array_equal(episode.experts, np.concatenate([first.experts, second.experts[24:]]))
    assert not np.array_equal(episode.experts, second.experts)

    problem, written, read = Problem(np.array(prompt), Example("", None, "")), OpenGroups(), OpenGroups()
    written.add(7, problem, one, 0)
    written.groups[7].episodes = [episode]
    write_groups(tmp_path, written.groups)
    read_groups(tmp_path, read, lambda _: problem, one)
    assert np.array_equal(read.groups[7].episodes[0].begun_turn().experts, episode.experts)


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("qwen3", {}, "needs a mixture of experts"),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 24}, "every layer has a sliding window"),
    ],
)
def test_what_cannot_be_recorded_is_refused(tiny, architecture, changes, message):
    with pytest.raises(RolloutError, match=message):
        Engine(tiny(architecture, **changes), device="cpu", record_experts=True)
