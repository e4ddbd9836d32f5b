"""The benchmark's definitions and plumbing. Nothing here depends on how long anything takes."""

import json

import pytest
import torch

from rollout import Engine, RolloutError, SamplingParams
from rollout.bench.floor import Floor
from rollout.bench.partial_timings import STEPS, time_partial_rollouts
from rollout.bench.replay import replaying
from rollout.bench.workloads import Workload, draw_workload
from rollout.cli.bench import SHAPES
from rollout.cli.main import main
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.models.registry import build_model, read_config
from tests.models import random_prompts


@pytest.mark.parametrize(
    ("name", "tokens", "floor"),
    [("math", 332_439, 12.7), ("long-prompt", 131_072, 3.0), ("tail", 8192, 1.34)],
)
def test_workloads_and_floors_are_the_published_ones(name, tokens, floor):
    workload = draw_workload(name, 151_936)
    assert workload.prompts[0][:3] == [101989, 111250, 11612]
    assert workload.output_tokens == tokens
    assert Floor(read_config(SHAPES["qwen3-1.7b"]), torch.bfloat16, 3e12, 798e12).seconds(
        workload
    ) == pytest.approx(floor, rel=0.02)


@pytest.mark.parametrize(
    ("shape", "billions"),
    [
        ("qwen3-1.7b", 1.72),
        ("smollm2-1.7b", 1.71),
        ("llama-3.1-8b", 8.03),
        ("qwen3-14b", 14.77),
        ("qwen3-30b-a3b", 30.53),
        ("qwen3-32b", 32.76),
    ],
)
def test_shapes_have_the_real_models_sizes(shape, billions):
    assert (
        round(build_model(read_config(SHAPES[shape])).parameters.byte_count(torch.bfloat16) / 2e9, 2)
        == billions
    )


def test_the_floor_reads_only_the_experts_that_are_chosen():
    one_token = Workload("", [[0]], [[1]])
    floor = Floor(read_config(SHAPES["qwen3-30b-a3b"]), torch.bfloat16, 1, 1e30)
    embedding = 151_936 * 2048
    assert floor.seconds(one_token) / 2 + embedding == pytest.approx(3.35e9, rel=0.01)  # the A3B of its name


@pytest.mark.thorough
def test_an_adapter_is_run_and_counts_in_the_floor(tiny, tmp_path, monkeypatch):
    drawn, floors = [], []

    def generate(engine, workload, params, repeats=1):
        drawn.append(
            engine.generate([[1, 2, 3]], SamplingParams(max_tokens=1, seed=0))[0].samples[0].logprobs
        )
        return 1.0

    monkeypatch.setattr("rollout.bench.suite.time_generation", generate)
    settings = [f"model.path={tiny()}", "device=cpu", "workloads=[tail]", "measure=[generate]"]
    for rank in (0, 32):
        assert main(["bench", *settings, f"lora.rank={rank}", f"output={tmp_path}/out.json"]) == 0
        floors.append(1 / json.loads((tmp_path / "out.json").read_text())["results"][-1]["ratio_to_floor"])
    assert list(drawn[0]) != list(drawn[-1])
    assert floors[1] > floors[0]


@pytest.mark.thorough
def test_every_measure_runs_and_is_written(tiny, tmp_path, capsys):
    model = tiny(max_position_embeddings=2048, num_hidden_layers=1, head_dim=16)
    assert (
        main(
            ["bench", f"model.path={model}", "device=cpu", "workloads=[tail]", f"output={tmp_path}/out.json"]
        )
        == 0
    )
    results = {
        (row["measure"], row["workload"]): row
        for row in json.loads((tmp_path / "out.json").read_text())["results"]
    }
    assert set(results) == {
        *((measure, None) for measure in ("start", "sleep 1", "sleep 2", "sleep 2 and update")),
        *((measure, "tail") for measure in ("generate", "filters", "no-group-attention", "step")),
        *((measure, "tail, cut") for measure in ("generate", "transformers")),
    }
    generated = results["generate", "tail"]
    assert generated["seconds"] * generated["tokens_per_second"] == pytest.approx(8192)
    assert {"generate_s", "score_s", "train_s", "sync_s", "switch_s"} <= set(results["step", "tail"])
    assert "x floor" in capsys.readouterr().out


def test_the_recorded_workload_is_a_real_jobs_batch():
    workload = draw_workload("recorded", 49_152)
    assert [len(lengths) for lengths in workload.lengths] == [8] * 64
    assert workload.rewards_of(0) == [0, 0, 0, 0, 0, 0, 1, 0]
    twice = draw_workload("recorded", 49_152, prompt_scale=2)
    assert twice.output_tokens == 2 * workload.output_tokens
    assert twice.prompts[0][0] != twice.prompts[64][0]


RECORDING = [
    {"prompt_ids": [5, 6, 7], "samples": [[8, 9, 10, 11] * 6, [0, 8, 9, 10, 11, 900], [8]]},
    {"prompt_ids": [5], "samples": [[1, 2, 3]], "rewards": [1]},
]


@pytest.mark.parametrize("speculation", ["off", 3])
def test_a_recording_is_replayed_and_the_engine_is_told_no_length(tiny, tmp_path, speculation):
    path = tmp_path / "groups.jsonl"
    path.write_text("".join(f"{json.dumps(group)}\r\n" for group in RECORDING) + "\r\n", "utf-8-sig")
    workload, engine = (
        draw_workload("recorded", 320, 1, path),
        Engine(tiny(), device="cpu", speculation=speculation),
    )
    prompts, settings = workload.requests(SamplingParams(seed=7))
    assert len(set(settings)) == 1
    with replaying(engine, workload, seed=7):
        tokens = [group.samples[0].token_ids for group in engine.generate(prompts, settings)]
    assert tokens == [[8, 9, 10, 11] * 5 + [8, 9, 10, 0], [1, 8, 9, 10, 11, 0], [0], [1, 2, 0]]
    assert (engine.counters.accepted_tokens > 10) == (speculation == 3)
    assert engine.generate(prompts, settings)[0].samples[0].token_ids != tokens[0]


@pytest.mark.parametrize(
    "line", ["{", "[]", '{"prompt_ids": [1], "samples": [[]]}', '{"prompt_ids": "a", "samples": [[1]]}']
)
def test_a_bad_line_of_a_recording_is_named(tmp_path, line):
    (tmp_path / "groups.jsonl").write_text(f"{json.dumps(RECORDING[0])}\n{line}")
    with pytest.raises(RolloutError, match=r"Line 2 of .*groups\.jsonl"):
        draw_workload("recorded", 320, 1, tmp_path / "groups.jsonl")


def test_a_recording_with_a_repeated_prompt_is_refused(tmp_path):
    (tmp_path / "groups.jsonl").write_text(f"{json.dumps(RECORDING[0])}\n" * 2)
    with pytest.raises(RolloutError, match="comes twice"):
        draw_workload("recorded", 320, 1, tmp_path / "groups.jsonl")


@pytest.mark.thorough
def test_an_update_is_the_same_under_each_memory_limit(tiny, tmp_path):
    model = tiny(max_position_embeddings=2048, num_hidden_layers=1, head_dim=16)
    settings = ["workloads=[recorded]", "prompt_scale=0.05", "measure=[update]", "update_memory_gib=[null,1]"]
    assert main(["bench", f"model.path={model}", "device=cpu", *settings, f"output={tmp_path}/out.json"]) == 0
    free, limited = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (free["measure"], limited["measure"]) == ("update", "update in 1 GiB")
    assert limited["grad_norm"] == pytest.approx(free["grad_norm"], rel=1e-3) != 0


@pytest.mark.thorough
def test_partial_rollouts_need_fewer_decode_steps_on_uneven_lengths(tiny):
    lengths = [[60 if number % 4 == 0 else 3, 2] for number in range(4 * STEPS)]
    workload = Workload("uneven", random_prompts([5] * len(lengths)), lengths)
    config, engine = load_config("train", TrainConfig, []), Engine(tiny(), device="cpu")
    whole, partial = (each for _, each in time_partial_rollouts(engine, workload, SamplingParams(), config))
    assert whole["seconds"] * whole["tokens_per_second"] == pytest.approx(sum(map(sum, lengths[: 4 * STEPS])))
    assert partial["tokens"] == whole["tokens"] == workload.output_tokens
    assert partial["decode_steps"] < whole["decode_steps"]


def test_a_workload_cut_short_is_not_reported(tiny, tmp_path, capsys):
    assert (
        main(
            ["bench", f"model.path={tiny()}", "device=cpu", "workloads=[tail]", f"output={tmp_path}/out.json"]
        )
        == 2
    )
    assert "drew 2048 of its 8192 tokens" in capsys.readouterr().err
