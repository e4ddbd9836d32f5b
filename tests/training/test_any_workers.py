"""What is learnt does not depend on the number of workers, nor on where Ray puts them."""

import pytest
import torch
from safetensors.torch import load_file

from rollout import TokenSequence
from rollout.controller.planning import plan_step
from rollout.policy.batches import deal_out
from rollout.workers.placement import order_by_node, split_replicas
from tests.jobs import assert_close_metrics, read_metrics, tiny_job
from tests.reliability.live import live_job
from tests.training.formulas import ScoredSample, algorithm

pytestmark = pytest.mark.thorough

ALGORITHMS = ("dapo", "gspo", "ppo")
RATE = 1e-4


@pytest.mark.parametrize("workers", [1, 2, 3, 8])
@pytest.mark.parametrize(("count", "updates"), [(24, 2), (8, 2), (9, 4), (3, 4)])
def test_the_same_groups_make_the_same_minibatches(workers, count, updates):
    prompts = [[index] * (1 + index * 7 % 11) for index in range(count)]
    groups = [[ScoredSample.of(TokenSequence([*each, 1], [0] * len(each) + [1]), 0.0)] for each in prompts]
    minibatches, *_ = plan_step(groups, algorithm("grpo", updates_per_step=updates), step=1)
    for number, minibatch in enumerate(minibatches):
        batches = deal_out(minibatch, workers)
        dealt = [minibatch[place].prompt_ids[0] for batch in batches for place in batch]
        assert sorted(dealt) == [*range(number, count, updates)]
        assert sum(map(bool, batches)) == min(workers, len(minibatch))


@pytest.mark.parametrize(
    ("nodes", "size", "expected", "split"),
    [
        ("A" + "B" * 8 + "A" * 7 + "CD" * 8, 8, "A" * 8 + "B" * 8 + "C" * 8 + "D" * 8, []),
        ("ABABAB" + "AAABBB", 4, "AAAABBBBAABB", [2]),
        ("ABBA", 1, "AABB", []),
    ],
)
def test_ranks_are_ordered_by_node(nodes, size, expected, split):
    bundles = order_by_node(nodes, size)
    assert sorted(bundles) == list(range(len(nodes)))
    assert "".join(nodes[bundle] for bundle in bundles) == expected
    assert split_replicas(expected, size) == split


def two_steps_of_each_algorithm(settings, workers, folder):
    results, settings = {}, [*settings, f"workers={workers}"]
    (folder / "first").mkdir(parents=True)
    with live_job(folder / "first", settings) as job:
        for name in ALGORITHMS:
            run = job.run_anew([*settings, f"algorithm={name}", f"output_dir={folder / name}", "steps=2"])
            results[name] = read_metrics(run), load_file(run / "checkpoints/step-2/model.safetensors")
    return results


def test_one_two_and_three_workers_reach_the_same_weights(tiny, tmp_path, record_property):
    settings = [*tiny_job(tiny, tmp_path / "sevens.jsonl"), "device=cpu", f"trainer.learning_rate={RATE}"]
    settings += ["prompts_per_step=5", "sampling.n=32"]
    # At AdamW's own epsilon, a gradient that happens to be near 0 turns its rounding into a whole step.
    settings += ["trainer.eps=1e-6"]
    expected, *others = (
        two_steps_of_each_algorithm(settings, workers, tmp_path / str(workers)) for workers in (1, 2, 3)
    )
    start = load_file(tiny(tokenizer=True) / "model.safetensors")
    for name, (expected_rows, expected_weights) in expected.items():
        assert all(row["train/grad_norm"] > 0 for row in expected_rows[1:])
        for results in others:
            rows, weights = results[name]
            assert_close_metrics(rows, expected_rows)
            moved = torch.cat([(expected_weights[key] - start[key]).flatten() for key in weights])
            apart = torch.cat([(expected_weights[key] - weights[key]).flatten() for key in weights])
            record_property(name, (apart.abs().max().item(), (apart.norm() / moved.norm()).item()))
            assert apart.norm() < 1e-3 * moved.norm()
            assert apart.abs().max() < RATE / 50
