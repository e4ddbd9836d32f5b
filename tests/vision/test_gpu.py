"""Images on the GPU's kernels, with graphs and speculation, in bfloat16."""

import pytest
import torch

from rollout import Engine, Policy, SamplingParams, TokenSequence
from tests.vision.families import CHATS, NAMED, Reference

pytestmark = pytest.mark.gpu
PARAMS = SamplingParams(n=8, max_tokens=12, ignore_eos=True, seed=0)


@pytest.mark.parametrize("backend", ["flashinfer", "triton"])
@pytest.mark.parametrize("family", NAMED)
def test_groups_are_as_accurate_as_transformers_after_a_sleep_and_an_update(
    seeing, reference, family, backend
):
    exact, rounded = reference(family, 1), Reference(seeing(family, 1))
    rounded.model.bfloat16()
    options = {"backend": backend, "prefill_chunk_tokens": 48, "max_batch_size": 64, "poison_on_wake": True}
    with Engine(seeing(family), kv_cache_tokens=8192, speculation=2, **options) as engine:
        engine.generate(CHATS, PARAMS)
        engine.sleep(2)
        engine.wake_up()
        engine.update_weights(exact.model.named_parameters())
        groups = engine.generate(CHATS, PARAMS) + engine.generate(CHATS, PARAMS)
    ours, theirs = [], []
    with torch.no_grad():
        for messages, group in zip(CHATS * 2, groups, strict=True):
            for sample in group.samples:
                expected = exact.logprobs(messages, sample.token_ids)
                ours.append(torch.tensor(sample.logprobs) - expected)
                theirs.append(rounded.logprobs(messages, sample.token_ids) - expected)
    assert torch.cat(ours).abs().mean() <= 1.5 * torch.cat(theirs).abs().mean()


@pytest.mark.parametrize("family", NAMED)
@pytest.mark.parametrize("settings", [{}, {"trainer.freeze_vision_tower": False}, {"lora.rank": 4}], ids=str)
def test_the_gap_stays_level_over_updates(seeing, family, settings):
    settings = settings | {"engine.kv_cache_tokens": 8192, "engine.poison_on_wake": True}
    gaps = []
    with Policy(seeing(family), settings) as policy:
        for _ in range(3):
            sequences = [
                TokenSequence.from_sample(group.prompt_ids, sample, advantages=place - 3.5)
                for group in policy.generate(CHATS, PARAMS)
                for place, sample in enumerate(group.samples)
            ]
            policy.forward_backward(sequences, "clipped")
            gaps.append(policy.optim_step(1e-3)["mismatch/logprob_abs_mean"])
    assert max(gaps) < min(0.1, 2 * gaps[0])
