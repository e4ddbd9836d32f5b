"""A LoRA run's checkpoints: in peft and transformers, as a model, as a start, and exported."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoTokenizer

from benchmarks.model_survey import tiny_model
from rollout import Engine, RolloutError, SamplingParams, TokenSequence
from rollout.cli.main import main
from rollout.cli.settings import load_config
from rollout.config import PolicyConfig, TrainConfig, from_settings
from rollout.controller.checkpoints import RunState
from rollout.controller.launch import prepare
from rollout.controller.run_folder import RunFolder
from rollout.training.delta_rule import fla_hidden
from tests.adapters import edit_settings, save_adapter
from tests.agents.servers import serving
from tests.checkpoint_formats import save_gemma3_with_vision
from tests.jobs import tiny_job
from tests.models import byte_tokenizer, load_reference, random_prompts, reference_logprobs, save_with_vision
from tests.training.test_trainer_files import load_with_vision

pytestmark = pytest.mark.thorough
STORED = Path(__file__).parents[1] / "reliability/stored"
PROMPT, REPLY = random_prompts([7, 9])
SMALL = {"device": "cpu", "max_model_len": 32, "max_batch_size": 2, "kv_cache_tokens": 64}


def trained(build, base, saved, *settings):
    """Returns the log-probs after one large step."""
    settings = "lora.rank=4", "trainer.learning_rate=2e-2", "guard.logprob_gap=100", *settings
    trainer = build(f"model.path={base}", *settings)
    sequence = TokenSequence(PROMPT + REPLY, [False] * len(PROMPT) + [True] * len(REPLY))
    [before] = trainer.logprobs([sequence])
    trainer.forward_backward([sequence], loss="cross_entropy")
    trainer.optim_step()
    trainer.save(saved)
    [after] = trainer.logprobs([sequence])
    assert (after - before).abs().mean() > 0.05
    return after


def assert_scores(model, expected):
    found = reference_logprobs(model.eval(), PROMPT, REPLY)
    torch.testing.assert_close(found.float(), expected.float(), atol=2e-4, rtol=0)


def export(*arguments):
    return main(["export", *map(str, arguments)])


def save_base(kind, tiny, folder):
    if kind == "qwen3_5_moe":
        save_with_vision(tiny(kind), kind, folder)
    elif kind == "gemma3":
        save_gemma3_with_vision(tiny(kind, final_logit_softcapping=None), folder, old_names=True)
    elif kind in ("gpt2", "deepseek_v3"):
        tiny_model(kind).save_pretrained(folder)
    else:
        shutil.copytree(tiny(kind), folder)
    return folder


@pytest.mark.parametrize("kind", ["qwen3_next", "gpt_oss", "deepseek_v3", "gpt2", "qwen3_5_moe", "gemma3"])
def test_peft_transformers_and_an_export_give_the_trainers_logprobs(build, tiny, tmp_path, kind):
    base, saved = save_base(kind, tiny, tmp_path / "base"), tmp_path / "saved"
    expected = trained(build, base, saved)
    assert not {"config.json", "model.safetensors"} & {path.name for path in saved.iterdir()}
    assert export(saved, tmp_path / "merged") == 0
    with fla_hidden():
        assert_scores(PeftModel.from_pretrained(load_reference(base), saved), expected)
        assert_scores(AutoPeftModelForCausalLM.from_pretrained(saved, dtype=torch.float32), expected)
        assert_scores(load_reference(saved), expected)
        assert_scores(load_reference(tmp_path / "merged"), expected)
        if kind in ("qwen3_5_moe", "gemma3"):
            assert_scores(PeftModel.from_pretrained(load_with_vision(base), saved), expected)
            assert_scores(AutoModelForImageTextToText.from_pretrained(saved, dtype=torch.float32), expected)
            assert load_file(tmp_path / "merged/model.safetensors").keys() == (
                load_file(base / "model.safetensors").keys()
            )


def test_a_run_from_an_adapter_keeps_its_scales_and_its_tokenizer(build, tiny, tmp_path):
    base, first, saved = tiny(tokenizer=True), tmp_path / "first", tmp_path / "saved"
    patterns = {"rank_pattern": {"v_proj": 6}, "alpha_pattern": {"up_proj": 30}, "use_rslora": True}
    save_adapter(base, first, **patterns)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "its own"
    tokenizer.save_pretrained(first)
    expected = trained(build, base, saved, "lora.rank=0", f"lora.path={first}")
    assert_scores(load_reference(saved), expected)
    assert AutoTokenizer.from_pretrained(saved).chat_template == "its own"
    build(f"model.path={base}", f"lora.path={first}").load(saved)
    for setting in ("lora.rank=4", "lora.alpha=12", "lora.targets=[q_proj]"):
        with pytest.raises(RolloutError, match=f"Leave {setting.partition('=')[0]} out"):
            build(f"lora.path={first}", setting)
    with pytest.raises(RolloutError, match="differs in targets, rank or alpha"):
        build("lora.rank=4").load(saved)
    with pytest.raises(RolloutError, match="holds an adapter"):
        build().load(saved)


def test_a_sharded_trainer_resumes_an_unsharded_one_and_back(build, tiny, tmp_path, monkeypatch):
    expected = trained(build, tiny(), tmp_path / "first")
    with monkeypatch.context() as as_with_tensor_parallel:
        as_with_tensor_parallel.setattr("rollout.training.trainer.load_frozen_base", lambda *_, **__: None)
        as_with_tensor_parallel.setattr("rollout.training.networks._needs_fsdp", lambda *_: True)
        (sharded := build("lora.rank=4")).load(tmp_path / "first")
    sharded.save(tmp_path / "second")
    assert (tmp_path / "second/optimizer/checksums.json").exists()
    (last := build("lora.rank=4")).load(tmp_path / "second")
    last.save(tmp_path / "third")
    assert_scores(load_reference(tmp_path / "third"), expected)
    moments = (load_file(tmp_path / name / "optimizer/exp_avg.safetensors") for name in ("first", "third"))
    torch.testing.assert_close(*moments, atol=0, rtol=0)


def test_an_adapter_of_a_quantised_base_is_run_and_exported_on_that(build, tiny, tmp_path):
    saved = tmp_path / "saved"
    expected = trained(build, tiny(), saved, "engine.quantization=int4")
    with Engine(saved, **SMALL) as engine:
        assert engine.layout.quantization == "int4"
    assert export(saved, tmp_path / "merged") == export(saved, tmp_path / "plain", "--unquantized-base") == 0
    assert_scores(load_reference(tmp_path / "merged"), expected)
    assert_scores(
        load_reference(tmp_path / "plain"), reference_logprobs(load_reference(saved), PROMPT, REPLY)
    )


def test_an_export_overwrites_nothing_and_checks_its_base(build, tiny, tmp_path, capsys, caplog):
    base, saved = shutil.copytree(tiny(), tmp_path / "base"), tmp_path / "saved"
    expected = trained(build, base, saved)
    moved = base.rename(tmp_path / "moved")
    for arguments, message in {
        (saved, moved): "already exists",
        (saved, tmp_path / "out"): "--base BASE",
        (saved, tmp_path / "out", "--base", tiny(seed=1)): "other base weights",
    }.items():
        assert export(*arguments) == 2
        assert message in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"saved", "moved"}
    assert export(saved, tmp_path / "out", "--base", moved) == 0
    assert_scores(load_reference(tmp_path / "out"), expected)
    assert export(tmp_path / "out", tmp_path / "small", "--dtype", "bfloat16") == 0
    assert "loses small changes" in caplog.text
    whole, small = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "small"))
    torch.testing.assert_close(small, {name: each.bfloat16() for name, each in whole.items()}, atol=0, rtol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_releases_checkpoint_is_a_model_and_an_adapter(tmp_path, version):
    checkpoint, base = STORED / f"format-{version}/ppo/checkpoints/step-2", STORED / "format-1/model"
    found = []
    for model, adapter in ((checkpoint, None), (base, checkpoint)):
        with Engine(model, adapter=adapter, **SMALL) as engine:
            [group] = engine.generate([[3, 4, 5]], SamplingParams(max_tokens=4, ignore_eos=True, seed=0))
            found.append(group.samples[0].logprobs)
    assert found[0] == pytest.approx(found[1], abs=1e-4)
    with pytest.raises(RolloutError, match="other base weights"):
        Engine(checkpoint, adapter=checkpoint, **SMALL)


def test_a_server_takes_an_adapter_of_its_base_and_shape(build, tiny, tmp_path):
    base = tiny(tokenizer=True)
    save_adapter(base, tmp_path / "first", lora_alpha=8)
    save_adapter(base, tmp_path / "alpha")
    trained(build, base, tmp_path / "second")
    trained(build, tiny(seed=1), tmp_path / "other")
    trained(build, base, tmp_path / "int4", "engine.quantization=int4")
    with serving(base, f"lora.path={tmp_path}/second") as reference:
        expected = reference.engine.weight_checksums()
    with serving(base, f"lora.path={tmp_path / 'first'}") as server:
        for folder, message in {
            tmp_path / "alpha": "rank or alpha differ",
            tmp_path / "other": "other base weights",
            tmp_path / "int4": "quantization=int4",
            base: "an update must be one too",
            tmp_path / "second": '"weight_version": 1',
        }.items():
            assert message in server.http.post("/update_weights", json={"path": str(folder)}).text
        assert server.engine.weight_checksums() == expected
    with serving(base) as server:
        answer = server.http.post("/update_weights", json={"path": str(tmp_path / "second")})
        assert "started without one" in answer.text


def open_run(tiny, folder, *settings):
    (folder / "run").mkdir(exist_ok=True)
    job = [*tiny_job(tiny, folder / "rows.jsonl"), f"output_dir={folder / 'run'}", "device=cpu"]
    config, task = prepare(load_config("train", TrainConfig, [*job, *settings]))
    return config, RunFolder(config, task)


def test_a_run_knows_its_adapter_by_content(tiny, tmp_path):
    base, adapter = tiny(tokenizer=True), tmp_path / "adapter"
    save_adapter(base, adapter)
    config, run = open_run(tiny, tmp_path, f"model.path={adapter}")
    assert (config.model.path, config.lora.path) == (str(base), str(adapter))
    with run.checkpoints.writing(RunState(1, 0, 0, {})):
        pass
    moved = adapter.rename(tmp_path / "moved")
    assert open_run(tiny, tmp_path, f"lora.path={moved}")[1].resumed.step == 1
    edit_settings(moved, lora_alpha=5)
    save_adapter(base, adapter, seed=1)
    for settings, message in {
        (f"model.path={moved}",): "lora.path holds other weights",
        (f"model.path={adapter}",): "lora.path holds other weights",
        (): "lora.path was",
        (f"teacher.path={moved}", "algorithm=distillation"): "teacher.path=.*has an adapter",
        (f"judge.path={moved}", "reward=judge"): "judge.path=.*has an adapter",
    }.items():
        with pytest.raises(RolloutError, match=message):
            open_run(tiny, tmp_path, *settings, "allow_changes=true")


def test_with_lora_the_quantization_is_not_free_to_change(tiny, tmp_path):
    with open_run(tiny, tmp_path, "lora.rank=2")[1].checkpoints.writing(RunState(1, 0, 0, {})):
        pass
    with pytest.raises(RolloutError, match=r"engine.quantization was None.*allow_changes"):
        open_run(tiny, tmp_path, "lora.rank=2", "engine.quantization=fp8")


@pytest.mark.parametrize(("is_built_in", "rate"), [(True, 1e-5), (False, 2e-5)])
def test_a_new_run_gets_loras_rate_and_a_stored_mixture_keeps_its_own_and_its_targets(
    tiny, tmp_path, is_built_in, rate
):
    job = [f"model.path={tiny('qwen3_moe', tokenizer=True)}", "lora.rank=2", "trainer.learning_rate=null"]
    job += ["data.train=arithmetic"] * is_built_in
    config, run = open_run(tiny, tmp_path, *job)
    assert config.trainer.learning_rate == pytest.approx(10 * rate)
    assert from_settings(PolicyConfig, {"lora.rank": 2}).peak_rate() == pytest.approx(2e-4)
    attention = ["k_proj", "o_proj", "q_proj", "v_proj"]
    with run.checkpoints.writing(RunState(1, 0, 0, {})) as checkpoint:  # as format 2 had it
        (checkpoint / "adapter").mkdir()
        (checkpoint / "adapter/adapter_config.json").write_text(json.dumps({"target_modules": attention}))
    record = json.loads((tmp_path / "run/run_config.json").read_text())
    record["format_version"], record["trainer"]["learning_rate"] = 2, rate
    del record["lora"]["path"]
    (tmp_path / "run/run_config.json").write_text(json.dumps(record))
    for _ in range(2):  # the second time, from the record that the first has written
        resumed, run = open_run(tiny, tmp_path, *job)
        assert (resumed.trainer.learning_rate, resumed.lora.targets, run.resumed.step) == (rate, attention, 1)
        assert resumed.trainer.lr_schedule == config.trainer.lr_schedule


def test_the_commands_without_a_trainer_take_an_adapter(tiny, tmp_path, capsys):
    base, adapter = tiny(tokenizer=True), tmp_path / "adapter"
    save_adapter(base, adapter)
    (adapter / "chat_template.jinja").write_text("Own: {{ messages[0].content }}")
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Hi", "answer": "7"}\n')
    assert main(["data", str(rows), f"model.path={adapter}"]) == 0
    assert "Own: Hi" in capsys.readouterr().out
    common = ["generate", "--json", "device=cpu", "sampling.max_tokens=4", "seed=0"]
    to_file = [f"data.path={rows}", f"output={tmp_path / 'samples.jsonl'}"]
    assert main([*common, "Hi", f"model.path={base}", f"lora.path={adapter}"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert main([*common, *to_file, f"model.path={adapter}"]) == 0
    for line in (printed, json.loads((tmp_path / "samples.jsonl").read_text())):
        [sample] = line["samples"]
        expected = reference_logprobs(load_reference(adapter), line["prompt_ids"], sample["token_ids"])
        assert sample["logprobs"] == pytest.approx(expected.tolist(), abs=2e-4)
        assert byte_tokenizer().decode(line["prompt_ids"]).endswith("Own: Hi")
    save_adapter(base, adapter, seed=1)
    assert main([*common, *to_file, f"model.path={adapter}"]) == 2
    assert "lora.path holds other weights" in capsys.readouterr().err
