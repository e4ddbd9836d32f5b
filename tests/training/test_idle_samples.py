"""Samples whose advantage is zero need no pass, and still count."""

import pytest
import torch

from rollout import Sample
from rollout.controller import learning
from tests.models import load_reference, random_prompts, reference_logprobs
from tests.training.conftest import ScoredGroup
from tests.training.test_gradients import train_and_keep_gradients


@pytest.fixture(scope="module")
def groups(tiny):
    """Of twelve, only the first two have rewards that differ."""
    model, groups = load_reference(tiny()), []
    for number, prompt in enumerate(random_prompts([3] * 12)):
        samples = [
            Sample(ids, reference_logprobs(model, prompt, ids).tolist(), [0] * len(ids), "", "stop")
            for ids in random_prompts([1, 2, 5, 1 + number], seed=number)
        ]
        groups.append(ScoredGroup(prompt, samples, [float(number < 2), 0, 0, 0]))
    return groups


@pytest.mark.parametrize(
    ("settings", "passed"),
    [
        ([], 8 + 16),
        (["algorithm.average=samples"], 8 + 16),
        (["algorithm.updates_per_step=2", "algorithm.epochs_per_step=2"], 4 * (4 + 16)),
        (["algorithm.entropy_coef=0.1"], 48),
    ],
)
def test_a_step_is_as_if_all_had_a_pass(build, groups, monkeypatch, settings, passed):
    settings = [*settings, "trainer.max_grad_norm=1e9", "trainer.micro_batch_tokens=400", "trainer.eps=1e-3"]
    monkeypatch.setattr(learning, "IDLE_EPISODES_CHECKED", 16)
    policy, counts = build(*settings), []
    run = policy.trainer.forward_backward
    policy.trainer.forward_backward = lambda batch, loss: counts.append(len(batch)) or run(batch, loss)
    metrics, found = train_and_keep_gradients(policy, groups)
    assert sum(counts) == passed

    monkeypatch.setattr(learning, "IDLE_EPISODES_CHECKED", 48)
    all_metrics, expected = train_and_keep_gradients(build(*settings), groups)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)
    assert metrics["train/tokens"] == all_metrics["train/tokens"] == 12 * 9 + 66
    for name, tolerance in {"loss": 1e-4, "grad_norm": 1e-4, "entropy": 0.02}.items():
        assert metrics[f"train/{name}"] == pytest.approx(
            all_metrics[f"train/{name}"], rel=tolerance, abs=1e-6
        )
