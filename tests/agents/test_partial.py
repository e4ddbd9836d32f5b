"""Partial rollouts: samples that go on after an update."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rollout import Engine, RolloutError, SamplingParams
from rollout.bench.partial_timings import LocalWorker
from rollout.controller.open_groups import OpenGroups
from rollout.controller.stored_groups import read_groups, write_groups
from rollout.data.examples import Example
from rollout.data.prompts import Problem
from rollout.engine.step_loop import StepLoop
from rollout.tracking.health import Health
from tests.jobs import tiny_job, train
from tests.models import leaked_pages, load_reference, random_prompts, reference_logprobs, run_to_end


def aborted_after(engine, steps, *request):
    number = engine.submit(*request)
    for _ in range(steps):
        engine.step()
    engine.abort(number)
    return engine.step()[number].samples


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_next"])
def test_an_aborted_sample_goes_on_as_if_it_had_not_stopped(tiny, architecture):
    engine, prompt = Engine(tiny(architecture, tokenizer=True), device="cpu"), random_prompts([20])[0]
    params = SamplingParams(max_tokens=30, ignore_eos=True, seed=1, top_logprobs=2)
    text = engine.generate([prompt], params)[0].samples[0].text
    stop = next(text[at : at + 2] for at in range(3, 30) if text[at : at + 2].isascii())
    for each in (params, replace(params, stop=stop)):
        [whole] = engine.generate([prompt], each)[0].samples
        begun = aborted_after(engine, len(whole.token_ids) + 1, prompt, each)
        assert begun[0].token_ids == whole.token_ids[:-1]  # so inside the stop string
        request = engine.submit(prompt, each, begun=begun)
        [sample] = run_to_end(engine)[request].samples
        assert (sample.token_ids, sample.text, sample.finish_reason) == (
            whole.token_ids,
            whole.text,
            whole.finish_reason,
        )
        assert sample.logprobs == pytest.approx(whole.logprobs, abs=1e-4)
    for wrong, message in (
        ([whole], "was aborted"),
        (begun * 2, "n=1"),
        ([replace(begun[0], logprobs=[])], "each token"),
    ):
        with pytest.raises(RolloutError, match=message):
            engine.submit(prompt, params, begun=wrong)


def test_each_token_keeps_its_version_and_log_prob_and_staleness_is_bounded(tiny):
    models = [load_reference(tiny(seed=seed)) for seed in range(3)]
    engine, groups, taken = Engine(tiny(), device="cpu"), OpenGroups(), []
    for version, model in enumerate(models):
        if version:
            engine.sleep(2)
            engine.wake_up()
            engine.update_weights(model.named_parameters())
        for number in [0, 1] if version == 0 else [version + 1]:
            problem = Problem(np.array(random_prompts([9], number)[0]), Example("", None, "row"))
            params = SamplingParams(ignore_eos=True, seed=number)
            groups.add(number, problem, params, version, budgets=[3, 100] if number == 0 else [3, 5])
        groups.run(StepLoop(LocalWorker(engine)), 1, due_version=version - 2)
        taken.append(groups.take(1))
        assert leaked_pages(engine) == 0
    assert [[*each] for each in taken] == [[1], [2], [0]]
    long = taken[2][0].episodes[1]
    assert (len(long.token_ids), set(long.weight_versions)) == (100, {0, 1, 2})
    exact = [reference_logprobs(model, long.prompt_ids, long.token_ids) for model in models]
    expected = [exact[version][place].item() for place, version in enumerate(long.weight_versions)]
    assert long.logprobs == pytest.approx(expected, abs=1e-4)


def test_the_first_releases_open_groups_are_read_whole_and_damage_is_refused(tmp_path):
    checkpoint = Path(__file__).parents[1] / "reliability/stored/format-1/ppo/checkpoints/step-2"
    problem, groups = Problem(np.array([1]), Example("", None, "row")), OpenGroups()
    read_groups(checkpoint, groups, lambda _: problem, SamplingParams(n=8))
    write_groups(tmp_path, groups.groups)
    stored = json.loads((checkpoint / "open_groups.json").read_text())
    assert json.loads((tmp_path / "open_groups.json").read_text()) == stored

    for damage in ([5], ["five"], None):
        stored[0]["attempts"][0]["token_ids"] = damage
        (tmp_path / "open_groups.json").write_text(json.dumps(stored))
        with pytest.raises(RolloutError, match=r"open_groups\.json is damaged"):
            read_groups(tmp_path, OpenGroups(), lambda _: problem, SamplingParams(n=8))


@pytest.mark.thorough
def test_open_groups_survive_a_checkpoint(tiny, tmp_path):
    """With speculation, which must not move the step on which a sample is paused."""
    job = [*tiny_job(tiny, tmp_path / "rows.jsonl"), "device=cpu", "steps=5", "checkpoint.every=2"]
    job += ["prompts_per_step=3", "partial.extra_prompts=3", "partial.max_staleness=2", "sampling.n=2"]
    job += [
        "sampling.max_tokens=150",
        "sampling.stop=[a,b,c,d,e]",
        "algorithm=ppo",
        "algorithm.updates_per_step=1",
    ]
    job += [f"reward={tmp_path}/reward.py", "scoring.workers=1", "engine.speculation=2"]
    (tmp_path / "reward.py").write_text("def compute_score(solution_str, **_): return len(solution_str) % 2")
    whole = train(tmp_path / "whole", *job)
    assert 0 < max(row.get("speculation/acceptance", 0) for row in whole) < 1
    assert max(row["partial/staleness_max"] for row in whole[1:]) in (1, 2)
    assert max(row.get("mismatch/logprob_abs_max", 0) for row in whole[1:]) < 1e-4
    assert max(row["partial/stale_logprob_abs_mean"] for row in whole[1:]) > 0.01  # past the guard's limit

    folder = shutil.copytree(
        tmp_path / "whole", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-[45]")
    )
    stored = json.loads((folder / "checkpoints/step-2/open_groups.json").read_text())
    assert json.loads((tmp_path / "whole/checkpoints/step-5/open_groups.json").read_text()) == []
    assert any(each["token_ids"] and not each["ending"] for group in stored for each in group["attempts"])
    for row, expected in zip(train(folder, *job), whole, strict=True):
        assert all(row[key] == value for key, value in expected.items() if not key.startswith("time/"))
    files = sorted((folder / "samples").glob("train-*"))
    origins = [json.loads(line)["origin"] for path in files for line in path.read_text().splitlines()]
    assert (len(origins), len(set(origins))) == (30, 15)


@pytest.mark.slow
def test_smollm2_learns_the_built_in_task(smollm2, tmp_path):
    rows = train(tmp_path, f"model.path={smollm2}", "device=cpu", "partial.extra_prompts=4")
    assert max(row["partial/stale_fraction"] for row in rows[1:]) > 0
    assert rows[-1]["val/reward/mean"] >= rows[0]["val/reward/mean"] + 0.2
    assert Health(rows).warnings == []
