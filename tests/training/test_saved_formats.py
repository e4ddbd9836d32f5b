"""What the built-in trainer saves of checkpoints in other formats loads in transformers and the engine."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.model_survey import tiny_model
from rollout import Engine
from tests.checkpoint_formats import save_gemma3_with_vision, save_in_mxfp4
from tests.training.conftest import groups_from
from tests.training.test_trainer_files import assert_holds, assert_same_weights, load_with_vision, tensors_in


def train_and_save(build, source, model, saved, *settings):
    """Checks the engine and a resumed run against the trainer, and returns its weights."""
    trainer = build(f"model.path={source}", *settings)
    trainer.train(groups_from(model)[:1])
    trainer.save(saved)
    weights = {name: tensor.cpu() for name, tensor in trainer.named_weights()}
    engine = Engine(saved, device="cpu", max_batch_size=2)
    from_files = engine.weight_checksums()
    engine.update_weights(weights)
    assert engine.weight_checksums() == from_files
    resumed = build(f"model.path={source}", *settings)
    resumed.load(saved)
    assert_same_weights(resumed, trainer)
    return weights


def assert_loads_as(saved, weights):
    model, report = AutoModelForCausalLM.from_pretrained(saved, output_loading_info=True)
    assert not any(report.values()), report
    loaded = model.state_dict()
    torch.testing.assert_close({name: loaded[name] for name in weights}, weights, atol=0, rtol=0)
    return model


def text_weights(whole):
    return dict(whole.model.language_model.named_parameters(prefix="model"))


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "mixtral", "deepseek_v3"])
@pytest.mark.thorough
def test_a_model_of_the_general_path(build, tmp_path, model_type):
    (model := tiny_model(model_type)).save_pretrained(tmp_path / "source")
    weights = train_and_save(build, tmp_path / "source", model, tmp_path / "saved")
    loaded = assert_loads_as(tmp_path / "saved", weights)
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(model.named_buffers()), atol=0, rtol=0)


def test_mxfp4_is_trained_and_saved_dequantised(build, tiny, tmp_path):
    plain = save_in_mxfp4(tiny("gpt_oss", intermediate_size=96), source := tmp_path / "source")
    assert_holds(build(f"model.path={source}"), plain)
    assert_loads_as(tmp_path / "saved", train_and_save(build, source, plain, tmp_path / "saved"))


@pytest.mark.parametrize("old_names", [False, True])
@pytest.mark.thorough
def test_gemma3_is_saved_whole_under_its_own_names(build, tiny, tmp_path, old_names):
    source, saved = tmp_path / "source", tmp_path / "saved"
    whole = save_gemma3_with_vision(tiny("gemma3", final_logit_softcapping=None), source, old_names)
    weights = train_and_save(build, source, whole, saved)
    assert tensors_in(saved).keys() == tensors_in(source).keys()
    loaded = load_with_vision(saved)
    torch.testing.assert_close(text_weights(loaded), weights, atol=0, rtol=0)
    torch.testing.assert_close(
        *(model.model.vision_tower.state_dict() for model in (loaded, whole)), atol=0, rtol=0
    )


def test_gemma3_with_dummy_weights_is_saved_whole(build, tiny, tmp_path):
    save_gemma3_with_vision(tiny("gemma3"), source := tmp_path / "source", old_names=True)
    (source / "model.safetensors").unlink()
    trainer = build(f"model.path={source}", "model.load_format=dummy")
    trainer.save(tmp_path / "saved")
    weights = {name: tensor.cpu() for name, tensor in trainer.named_weights()}
    torch.testing.assert_close(text_weights(load_with_vision(tmp_path / "saved")), weights, atol=0, rtol=0)
