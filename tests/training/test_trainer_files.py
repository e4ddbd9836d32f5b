"""The built-in trainer reads and writes a model in parts."""

import json
import re
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForImageTextToText, AutoTokenizer

from rollout import Engine, RolloutError
from rollout.training import networks, sharded_state, tensor_files
from rollout.weights.files import weight_files
from tests.models import ARCHITECTURES, byte_tokenizer, load_reference, save_fp8_checkpoint, save_with_vision
from tests.training.conftest import groups_from

FILE_BYTES = 200_000
SPECULATION = ("mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight")
OTHER_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "LICENSE")


def assert_holds(trainer, model):
    held = {name: each.cpu() for name, each in trainer.named_weights()}
    torch.testing.assert_close(held, dict(model.named_parameters()), atol=0, rtol=0)


@pytest.fixture
def saved_in_parts(build, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(networks, "_needs_fsdp", lambda: True)
    monkeypatch.setattr(tensor_files, "FILE_BYTES", FILE_BYTES)
    monkeypatch.setattr(sharded_state, "SHARD_FILE_BYTES", FILE_BYTES)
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
    models, whole, build_model, fully_shard = [], [], networks.build_model, networks.fully_shard

    def built(*arguments, **options):
        models.append(build_model(*arguments, **options))
        return models[-1]

    def sharded(module, **options):
        parameters = models[-1].model.model.named_parameters()
        names = [name for name, each in parameters if not (each.is_meta or isinstance(each, DTensor))]
        whole.append({re.match(r"layers\.\d|\w+", name)[0] for name in names if ".lora_" not in name})
        fully_shard(module, **options)

    monkeypatch.setattr(networks, "build_model", built)
    monkeypatch.setattr(networks, "fully_shard", sharded)
    monkeypatch.setattr(networks, "_needs_fsdp", lambda *_: True)  # one GPU would do without
    monkeypatch.setattr("rollout.training.trainer.load_frozen_base", lambda *_, **__: None)  # tensor parallel
    build("algorithm=ppo", lora)
    assert whole == [{"layers.0"}, {"layers.1"}, {"embed_tokens", "norm"}] * 2  # the policy, then the critic


def test_a_missing_expert_is_named(build, tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_moe"), tmp_path / "model")
    weights = load_file(tiny("qwen3_moe") / "model.safetensors")
    del weights["model.layers.2.mlp.experts.5.up_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(RolloutError, match=r"lack model.layers.2.mlp.experts.gate_up_proj"):
        build(f"model.path={folder}")


def test_tied_tensors_that_are_both_stored_must_be_equal(build, tiny, tmp_path):
    source = tiny("llama", tie_word_embeddings=True)
    folder = shutil.copytree(source, tmp_path / "model")
    weights = load_file(source / "model.safetensors")
    head = weights["model.embed_tokens.weight"].clone()
    save_file(weights | {"lm_head.weight": head}, folder / "model.safetensors")
    assert_holds(build(f"model.path={folder}"), load_reference(source))

    head[-1, -1] += 1
    save_file(weights | {"lm_head.weight": head}, folder / "model.safetensors")
    with pytest.raises(RolloutError, match="the model's config ties them"):
        build(f"model.path={folder}")


def bytes_in(path):
    return sum(tensor.nbytes for tensor in load_file(path).values())


def test_the_writer_holds_no_earlier_tensor_and_keeps_every_dtype_aligned(tmp_path):
    dtypes = [torch.bool, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int64, torch.float16]
    tensors = {str(dtype): torch.rand(3, 5).mul(9).to(dtype) for dtype in dtypes} | {"scalar": torch.rand(())}
    storages = []

    def copies():
        for name, tensor in tensors.items():
            assert all(storage() is None for storage in storages[:-1])
            copy = tensor.clone()
            storages.append(weakref.ref(copy.untyped_storage()))
            yield name, copy

    tensor_files.write_files(tmp_path / "mixed.safetensors", copies(), outline=tensors)
    torch.testing.assert_close(load_file(tmp_path / "mixed.safetensors"), tensors, atol=0, rtol=0)


def test_a_checkpoint_in_parts_loads_everywhere_and_resumes(saved_in_parts, build, tmp_path):
    for stem in ("model", "optimizer/shard", "critic/shard", "critic/optimizer/shard"):
        sizes = [bytes_in(part) for part in tmp_path.glob(f"{stem}-*")]
        assert max(sizes) <= FILE_BYTES < sum(sizes)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert sum(map(bytes_in, tmp_path.glob("model-*"))) == index["metadata"]["total_size"]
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


def tensors_in(folder):
    return {name: tensor.clone() for path in weight_files(folder) for name, tensor in load_file(path).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def load_with_vision(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def text_weights(whole):
    named = whole.named_parameters()
    return {name.replace("language_model.", ""): each for name, each in named if ".visual." not in name}


def assert_same_weights(first, second):
    torch.testing.assert_close(dict(first.named_weights()), dict(second.named_weights()), atol=0, rtol=0)


def add_what_training_ignores(folder):
    """As in Qwen's own folders, the weights are in bf16."""
    tensors = tensors_in(folder) | {name: torch.randn(32, 64) for name in SPECULATION}
    save_file({name: each.bfloat16() for name, each in tensors.items()}, folder / "model.safetensors")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    del settings["tokenizer_class"]  # which leaves the choice to the model's type
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    for name in (*OTHER_FILES, "run_state.json"):
        (folder / name).write_text(json.dumps({"name": name}))


def assert_loses_nothing(source, saved):
    before, after = tensors_in(source), tensors_in(saved)
    assert {name: each.shape for name, each in after.items()} == {
        name: each.shape for name, each in before.items()
    }
    untrained = [name for name in before if name.startswith(("mtp.", "model.visual."))]
    torch.testing.assert_close(
        *([each[name] for name in untrained] for each in (before, after)), atol=0, rtol=0
    )
    assert config_of(saved) == config_of(source)
    old, new = map(AutoTokenizer.from_pretrained, (source, saved))
    assert (type(new), new.chat_template) == (type(old), old.chat_template)
    assert all((saved / name).read_bytes() == (source / name).read_bytes() for name in OTHER_FILES)
    assert not (saved / "run_state.json").exists()


@pytest.fixture(params=["qwen3_5", "qwen3_5_moe"])
def with_vision(request, tiny, tmp_path):
    save_with_vision(tiny(request.param), request.param, tmp_path / "source")
    add_what_training_ignores(tmp_path / "source")
    return tmp_path / "source"


def trained(build, source, *settings):
    trainer = build(f"model.path={source}", "guard.logprob_gap=100", *settings)
    trainer.train(groups_from(load_reference(source))[:1])
    return trainer


@pytest.mark.thorough
def test_a_model_with_vision_is_saved_whole_and_resumes(build, with_vision, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 50_000)  # which parts one layer's experts
    trainer, saved = trained(build, with_vision), tmp_path / "saved"
    trainer.save(saved)
    assert_loses_nothing(with_vision, saved)
    weights = {name: each.cpu() for name, each in trainer.named_weights()}
    torch.testing.assert_close(text_weights(load_with_vision(saved)), weights, atol=0, rtol=0)

    engine = Engine(saved, device="cpu", max_batch_size=2)
    from_files = engine.weight_checksums()
    engine.update_weights(weights)
    assert engine.weight_checksums() == from_files
    resumed = build(f"model.path={with_vision}")
    resumed.load(saved)
    assert_same_weights(resumed, trainer)


def test_a_text_model_keeps_its_names_its_config_and_its_unused_tensors(build, tiny, tmp_path):
    source = shutil.copytree(tiny("qwen3_next", attention_dropout=0.1), tmp_path / "source")
    add_what_training_ignores(source)
    trainer = trained(build, source)
    trainer.save(tmp_path / "saved")
    assert_loses_nothing(source, tmp_path / "saved")
    assert_holds(trainer, load_reference(tmp_path / "saved"))


@pytest.mark.parametrize("rank", [0, 4])
def test_a_checkpoint_of_the_text_model_alone_still_resumes(build, with_vision, tmp_path, rank):
    """Earlier releases saved every tensor under the trainer's own name."""
    trainer, saved = trained(build, with_vision, f"lora.rank={rank}"), tmp_path / "saved"
    trainer.save(saved)
    if rank:
        path = saved / "adapter_model.safetensors"
        adapter = [
            (name.replace("language_model.", ""), each.clone()) for name, each in load_file(path).items()
        ]
        tensor_files.write_files(path, dict(adapter).items(), dict(adapter))
    else:
        weights = dict(trainer.named_weights())
        tensor_files.write_files(saved / "model.safetensors", weights.items(), weights)
    resumed = build(f"model.path={with_vision}", f"lora.rank={rank}")
    resumed.load(saved)
    assert_same_weights(resumed, trainer)


def test_dummy_weights_are_saved_with_a_random_vision_model(build, with_vision, tmp_path, caplog):
    (with_vision / "model.safetensors").unlink()
    trainer = build(f"model.path={with_vision}", "model.load_format=dummy")
    trainer.save(tmp_path / "saved")
    assert "vision model is random" in caplog.text
    weights = {name: each.cpu() for name, each in trainer.named_weights()}
    torch.testing.assert_close(text_weights(load_with_vision(tmp_path / "saved")), weights, atol=0, rtol=0)


def test_unused_tensors_in_fp8_are_dequantised_with_the_rest(build, tiny, tmp_path):
    plain, source, saved = tmp_path / "plain", tmp_path / "fp8", tmp_path / "saved"
    save_with_vision(tiny("qwen3_5"), "qwen3_5", plain)
    save_file(tensors_in(plain) | {SPECULATION[1]: torch.randn(32, 64)}, plain / "model.safetensors")
    save_fp8_checkpoint(plain, source)
    build(f"model.path={source}").save(saved)
    before, after = tensors_in(source), tensors_in(saved)
    assert after.keys() == tensors_in(plain).keys()
    exact = before[SPECULATION[1]].float() * before[f"{SPECULATION[1]}_scale_inv"]
    torch.testing.assert_close(after[SPECULATION[1]], exact, atol=0, rtol=0)
    assert config_of(saved) == config_of(plain)
    load_with_vision(saved)


def test_a_save_needs_nothing_of_the_source(build, with_vision, tmp_path):
    def saved_files(folder):
        trainer.save(folder, weights_only=True)
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    trainer = build(f"model.path={with_vision}")
    expected = saved_files(tmp_path / "expected")
    weights = with_vision / "model.safetensors"
    weights.write_bytes(bytes(weights.stat().st_size))  # in place, which a mapped file would follow
    shutil.rmtree(with_vision)
    assert saved_files(tmp_path / "saved") == expected
    load_with_vision(tmp_path / "saved")


@pytest.mark.parametrize("place", [0.3, 0.95])
def test_a_checkpoint_with_a_hole_is_refused_as_a_model(build, tmp_path, place):
    build().save(saved := tmp_path / "saved", weights_only=True)
    with (saved / "model.safetensors").open("r+b") as file:
        file.seek(int((saved / "model.safetensors").stat().st_size * place))
        file.write(bytes(512))
    for load in (lambda: Engine(saved, device="cpu"), lambda: build(f"model.path={saved}")):
        with pytest.raises(RolloutError, match=r"model\.safetensors is damaged: .* checksum"):
            load()
