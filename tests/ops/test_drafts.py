"""The drafter's kernels give their reference's very numbers, and `auto` spends drafts where they pay."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout import Engine, SamplingParams
from rollout.engine.scheduler.draft_budget import DraftBudget, StepCost
from rollout.ops.batches import DraftReport
from rollout.ops.drafts import LEVELS, DraftState
from rollout.ops.gpu import GpuDrafter
from rollout.ops.kernels import verification
from rollout.ops.reference_drafts import ReferenceDrafter
from tests.models import random_prompts

KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def mapped(function, value):
    if isinstance(value, tuple):
        parts = [mapped(function, part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return function(value) if isinstance(value, torch.Tensor) else value


def tensors_in(value):
    tensors = []
    mapped(tensors.append, value)
    return tensors


class BothDrafters:
    """Runs the kernels on copies, then the reference, and compares all that they wrote."""

    def __getattr__(self, method):
        def run(*arguments):
            copies = mapped(lambda tensor: tensor.to(KERNEL_DEVICE, copy=True).contiguous(), arguments)
            found = getattr(GpuDrafter, method)(*copies)
            expected = getattr(ReferenceDrafter(), method)(*arguments)
            for ours, theirs in zip(
                tensors_in((found, copies)), tensors_in((expected, arguments)), strict=True
            ):
                assert torch.equal(ours.cpu(), theirs), method
            return expected

        return run


@pytest.mark.thorough
@pytest.mark.parametrize(("draft_tokens", "budget"), [(3, 4), (4, 100)])
def test_the_kernels_equal_their_reference(tiny, monkeypatch, draft_tokens, budget):
    monkeypatch.setattr(verification, "DRAFTS_AT_ONCE", 16)  # several rounds
    monkeypatch.setattr(DraftBudget, "choose", lambda self, rows, _: min(budget, rows * draft_tokens))
    engine = Engine(tiny(), device="cpu", speculation=draft_tokens, max_batch_size=6, max_model_len=64)
    inputs = engine._runner._inputs
    inputs._drafter = BothDrafters()
    inputs._state = DraftState(inputs._state.table[:256], *inputs._state[1:])  # so that entries collide
    params = SamplingParams(n=2, temperature=0.2, ignore_eos=True, seed=0)
    engine.generate(
        random_prompts([1, 11, 14], vocab=3), [replace(params, max_tokens=n) for n in (14, 5, 11)]
    )
    assert 0 < engine.counters.accepted_tokens < engine.counters.drafted_tokens


QWEN3_1_7B = StepCost(28, 3_440_000_000, 0, 0.0, 3.44e9, 114_688)


def budget_after(rows, right, kv_tokens=200, cost=QWEN3_1_7B):
    """Each row offers drafts at chances of 0.6, 0.36 and so on, and `right` of the first ones are."""
    budget, offers = DraftBudget(7, 768, cost), np.zeros(LEVELS)
    offers[(0.6 ** np.arange(1, 8) * (LEVELS - 1)).astype(int)] = rows
    for _ in range(50):
        budget.observe(DraftReport(np.zeros(rows), right * rows, 0.6 * rows, offers), rows)
    return budget.choose(rows, lambda: rows * kv_tokens)


def test_auto_drafts_less_as_the_batch_grows_or_the_drafts_fail():
    assert DraftBudget(7, 768, QWEN3_1_7B).choose(8, lambda: 0) == 0  # nothing is known yet
    per_row = [budget_after(rows, right=0.6) / rows for rows in (8, 64, 256)]
    assert per_row[0] > per_row[1] > per_row[2] > 0
    assert budget_after(8, right=0.0) == budget_after(512, right=0.0) == 0
    # Long rows spend their time on reading KV, which a draft shares.
    assert budget_after(512, right=0.4, kv_tokens=10) == 0 < budget_after(512, right=0.4, kv_tokens=2000)


def test_auto_counts_the_states_that_accepted_drafts_rewrite():
    hybrid = StepCost(32, 8_400_000_000, 0, 0.0, 8.4e9, 32_768, state_bytes=52_000_000)  # Qwen3.5-4B
    assert budget_after(8, right=0.6, cost=hybrid) > 0
    assert budget_after(256, right=0.6, cost=hybrid) == 0 < budget_after(256, right=0.6)


def test_auto_counts_the_experts_that_drafts_would_read():
    experts = StepCost(48, 3 * 10**9, 58 * 10**9, 8 / 128, 6e9, 98_304)
    assert budget_after(1, right=0.6, cost=experts) == 0 < budget_after(1, right=0.6)
