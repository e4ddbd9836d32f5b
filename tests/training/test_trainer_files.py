"""The built-in trainer reads and writes a model in parts."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor

from rollout import Engine, RolloutError
from tests.models import ARCHITECTURES, load_reference, save_with_vision
from tests.training.conftest import groups_from
from trainer_adapters.native import networks, tensor_files

FILE_BYTES = 200_000


def assert_holds(trainer, model):
    held = {name: each.cpu() for name, each in trainer.named_weights()}
    torch.testing.assert_close(held, dict(model.named_parameters()), atol=0, rtol=0)


@pytest.fixture
def saved_in_parts(build, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "FILE_BYTES", FILE_BYTES)
    trainer = build("algorithm=ppo")
    trainer.train(groups_from(load_reference(tiny())))
    trainer.save(tmp_path)
    return trainer


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_weights_are_those_that_transformers_reads(build, tiny, architecture):
    folder = tiny(architecture, shard_size="100KB")
    assert_holds(build(f"model.path={folder}"), load_reference(folder))


def test_the_text_model_is_taken_from_a_checkpoint_with_vision(build, tiny, tmp_path):
    whole = save_with_vision(tiny("qwen3_5_moe"), "qwen3_5_moe", tmp_path)
    assert build(f"model.path={tmp_path}").train(groups_from(whole))["mismatch/logprob_abs_max"] < 1e-4


@pytest.mark.parametrize("lora", ["lora.rank=0", "lora.rank=4"])
def test_only_the_layer_being_sharded_is_ever_whole(build, monkeypatch, lora):
    models, whole, build_model, fully_shard = [], [], networks._build_model, networks.fully_shard

    def built(*arguments, **options):
        models.append(build_model(*arguments, **options))
        return models[-1]

    def sharded(module, **options):
        parameters = models[-1][0].model.named_parameters()
        names = [name for name, each in parameters if not (each.is_meta or isinstance(each, DTensor))]
        whole.append({re.match(r"layers\.\d|\w+", name)[0] for name in names if ".lora_" not in name})
        fully_shard(module, **options)

    monkeypatch.setattr(networks, "_build_model", built)
    monkeypatch.setattr(networks, "fully_shard", sharded)
    build("algorithm=ppo", lora)
    assert whole == [{"layers.0"}, {"layers.1"}, {"embed_tokens", "norm"}] * 2  # the policy, then the critic


def test_a_missing_expert_is_named(build, tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_moe"), tmp_path / "model")
    weights = load_file(tiny("qwen3_moe") / "model.safetensors")
    del weights["model.layers.2.mlp.experts.5.up_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(RolloutError, match=r"lack model.layers.2.mlp.experts.gate_up_proj"):
        build(f"model.path={folder}")


def test_a_checkpoint_in_parts_loads_everywhere_and_resumes(saved_in_parts, build, tmp_path):
    for stem in ("model", "optimizer/exp_avg", "critic/weights", "critic/optimizer/exp_avg_sq"):
        index = json.loads((tmp_path / f"{stem}.safetensors.index.json").read_text())
        sizes = [sum(each.nbytes for each in load_file(part).values()) for part in tmp_path.glob(f"{stem}-*")]
        assert max(sizes) <= FILE_BYTES < sum(sizes) == index["metadata"]["total_size"]
    model, engine = load_reference(tmp_path), Engine(tmp_path, device="cpu")
    assert_holds(saved_in_parts, model)
    from_files = engine.weight_checksums()
    engine.update_weights(saved_in_parts.named_weights())
    assert engine.weight_checksums() == from_files

    resumed, groups = build("algorithm=ppo"), groups_from(model, seed=1)
    resumed.load(tmp_path)
    assert resumed.train(groups) == pytest.approx(saved_in_parts.train(groups), rel=1e-5, abs=1e-7)
    torch.testing.assert_close(dict(resumed.named_weights()), dict(saved_in_parts.named_weights()))


def test_a_damaged_part_or_index_is_named(saved_in_parts, tmp_path):
    for name, damage in [
        ("model-00002.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
        ("model-00002.safetensors", lambda content: content[:-1]),
        ("model.safetensors.index.json", lambda content: content[:-9]),
        ("model.safetensors.index.json", lambda content: content.replace(b"model.norm", b"model.worm")),
        ("model.safetensors.index.json", lambda content: b'{"weight_map": []}'),
    ]:
        content = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(damage(content))
        with pytest.raises(RolloutError, match=f"{name} is damaged"):
            saved_in_parts.load(tmp_path)
        (tmp_path / name).write_bytes(content)


def test_whoever_can_read_the_folder_can_read_the_weights(saved_in_parts, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o750)
    saved_in_parts.save(shared)
    assert {part.stat().st_mode & 0o777 for part in shared.glob("*.safetensors")} == {0o640}
