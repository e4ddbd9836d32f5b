"""Checkpoints whose tensors are not named or stored as the modules hold them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.model_survey import largest_error, tiny_model
from rollout import Engine, RolloutError
from rollout.server.checkpoints import read_checkpoint
from rollout.workers.sync import CheckedSync
from tests.checkpoint_formats import save_gemma3_with_vision, save_in_mxfp4
from trainer_adapters.shared.engines import InProcessEngine

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def start(folder, **options):
    return Engine(folder, device="cpu", max_batch_size=32, poison_on_wake=True, **options)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def assert_holds(engine, model):
    loaded = engine.weight_checksums()
    engine.update_weights(model.named_parameters())
    assert engine.weight_checksums() == loaded


@pytest.mark.parametrize("implementation", ["native", "transformers"])
def test_mxfp4_loads_as_transformers_dequantises_it(tiny, tmp_path, implementation):
    plain = save_in_mxfp4(tiny("gpt_oss", intermediate_size=96), tmp_path / "model")
    engine = start(tmp_path / "model", implementation=implementation)
    assert largest_error(engine, plain) < 1e-3
    assert_holds(engine, plain)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: dict(list(scales.items())[1:]), "_blocks, but lacks .*_scales"),
        (lambda scales: {name: tensor.float() for name, tensor in scales.items()}, "is not MXFP4"),
    ],
)
def test_damaged_mxfp4_is_named(tiny, tmp_path, change, message):
    save_in_mxfp4(tiny("gpt_oss", intermediate_size=96), folder := tmp_path / "model")
    save_file(change(load_file(folder / "model-2.safetensors")), folder / "model-2.safetensors")
    with pytest.raises(RolloutError, match=message):
        start(folder)


@pytest.mark.parametrize("implementation", ["native", "transformers"])
@pytest.mark.parametrize("old_names", [False, True])
def test_the_text_model_of_gemma3_runs(tiny, tmp_path, old_names, implementation):
    whole = save_gemma3_with_vision(tiny("gemma3", final_logit_softcapping=None), tmp_path, old_names)
    engine = start(tmp_path, implementation=implementation)
    assert largest_error(engine, whole) < 1e-3
    assert_holds(engine, whole)


def test_gpt2s_names_lack_their_prefix_and_include_masks(tmp_path):
    (model := tiny_model("gpt2")).save_pretrained(tmp_path)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).bool(), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    rewrite(
        tmp_path,
        lambda tensors: {name.removeprefix("transformer."): tensors[name] for name in tensors} | masks,
    )
    assert_holds(start(tmp_path), model)


def test_mixtrals_experts_are_stacked_in_the_order_of_their_numbers(tmp_path):
    (model := tiny_model("mixtral", num_local_experts=12)).save_pretrained(tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.11.w3.weight" in load_file(tmp_path / "model.safetensors")
    assert_holds(start(tmp_path), model)


@pytest.mark.parametrize(
    ("model_type", "change", "message"),
    [
        ("mixtral", {"model.layers.0.block_sparse_moe.experts.3.w1.weight": None}, "experts.gate_up_proj"),
        ("mixtral", {"model.layers.0.block_sparse_moe.experts.3.w2.weight": None}, "down_proj has shape"),
        ("granite", {"model.layers.9.mlp.up_proj.weight": torch.ones(2)}, "unknown tensor, model.layers.9"),
        ("deepseek_v3", {BIAS: None}, f"lack {BIAS}"),
    ],
)
def test_a_missing_or_extra_tensor_is_named(tmp_path, model_type, change, message):
    tiny_model(model_type).save_pretrained(tmp_path)
    rewrite(
        tmp_path,
        lambda tensors: {name: each for name, each in (tensors | change).items() if each is not None},
    )
    with pytest.raises(RolloutError, match=message):
        start(tmp_path)


def test_an_update_may_bring_a_buffer_and_the_next_may_leave_it_out(tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    engine, other = start(tmp_path), tiny_model("deepseek_v3", seed=1)
    engine.update_weights(other.state_dict())
    engine.sleep(level=2)
    engine.wake_up()
    engine.update_weights(other.named_parameters())
    assert largest_error(engine, other) < 1e-3


def test_a_routers_bias_stays_in_fp32_through_a_checked_sync(tmp_path):
    (model := tiny_model("deepseek_v3")).save_pretrained(tmp_path)
    engine = start(tmp_path, dtype="bfloat16")
    sync = CheckedSync(engine, rank=0)
    sync.begin()
    sync.write((name, tensor.bfloat16()) for name, tensor in model.state_dict().items())
    sync.commit()
    sync.verify()
    assert torch.equal(engine._parameters.targets[BIAS], model.get_buffer(BIAS))


def test_dummy_buffers_never_stand_in_for_a_trainers(tmp_path):
    (model := tiny_model("apertus")).config.save_pretrained(tmp_path)  # whose buffers have no axis
    engine = start(tmp_path, load_format="dummy")
    with pytest.raises(RolloutError, match=r"lack .*act_fn\.beta.*state_dict"):
        engine.update_weights(model.named_parameters())
    engine.update_weights(model.state_dict())
    engine.update_weights(model.named_parameters())
    assert largest_error(engine, model) < 1e-3


def test_an_adapter_takes_the_buffers_from_its_trainers_model(tmp_path):
    (model := tiny_model("deepseek_v3")).config.save_pretrained(tmp_path)
    adapter = InProcessEngine(start(tmp_path, load_format="dummy"), rank=0, group=None, model=model)
    for tensors in (model.named_parameters(), model.state_dict().items()):
        adapter.write(tensors)
        adapter.commit()
        assert largest_error(adapter.engine, model) < 1e-3


def test_a_server_converts_a_checkpoint_and_compares_all_of_its_config(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "first")
    (model := tiny_model("mixtral", seed=1)).save_pretrained(second := tmp_path / "second")
    engine = start(tmp_path / "first")
    engine.update_weights(read_checkpoint(second, engine))
    assert_holds(engine, model)
    path = second / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_experts_per_tok": 3}))
    with pytest.raises(RolloutError, match="num_experts_per_tok=3 for 2"):
        read_checkpoint(second, engine)
