"""Whole training jobs on a GPU: Ray, FlashInfer, graphs, sleep and CUDA IPC."""

import os

import pytest
import torch
from transformers import AutoConfig

from tests.jobs import ROLLOUT, read_metrics, run, tiny_job, train
from tests.models import byte_tokenizer

pytestmark = pytest.mark.gpu
QWEN3_1_7B = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


def test_smollm2_learns_and_the_engine_agrees_with_the_trainer(smollm2, tmp_path):
    output = run(
        [*ROLLOUT, "train", f"model.path={smollm2}", "engine.poison_on_wake=true", f"output_dir={tmp_path}"]
    )
    assert "on cuda" in output
    assert "shared memory" not in output
    rows = read_metrics(tmp_path)
    assert rows[-1]["val/reward/mean"] >= rows[0]["val/reward/mean"] + 0.2
    assert max(row["mismatch/logprob_abs_mean"] for row in rows[1:]) < 0.03


def test_a_tiny_model_learns_on_the_other_paths(tiny, tmp_path):
    settings = [
        "model.dtype=float16",
        "sync.transport=shared_memory",
        "sleep_level=1",
        "algorithm.kl_coef=0.001",
    ]
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    rows = train(tmp_path, *tiny_job(tiny, tmp_path / "sevens.jsonl"), *settings, "steps=30", env=environment)
    assert rows[-1]["val/reward/mean"] >= rows[0]["val/reward/mean"] + 0.5
    assert max(row["mismatch/logprob_abs_mean"] for row in rows[1:]) < 0.03


@pytest.mark.parametrize("offload", ["true", "null"])
def test_engine_and_trainer_share_the_card_at_full_size(tiny, tmp_path, offload):
    """The trainer's state does not fit beside an engine of this size: one leaves, or the other shrinks."""
    if torch.cuda.get_device_properties(0).total_memory < 70 * 2**30:
        pytest.skip("needs an 80 GB GPU")
    AutoConfig.for_model("qwen3", **QWEN3_1_7B).save_pretrained(tmp_path / "model")
    byte_tokenizer(answers=True).save_pretrained(tmp_path / "model")
    model = [f"model.path={tmp_path}/model", "model.load_format=dummy", "trainer.learning_rate=1e-6"]
    engine = ["engine.max_model_len=4096", "sampling.max_tokens=64"]
    engine += [f"trainer.offload={offload}"]
    rows = train(tmp_path / "run", *tiny_job(tiny, tmp_path / "sevens.jsonl"), *model, *engine, "steps=3")
    assert all(row["train/grad_norm"] > 0 for row in rows[1:])
    assert max(row["mismatch/logprob_abs_mean"] for row in rows[1:]) < 0.03


def test_a_teacher_takes_its_turn_beside_an_engine_at_80_percent(tiny, tmp_path):
    """The teacher's 15 GiB would not fit in what the engine leaves."""
    if torch.cuda.get_device_properties(0).total_memory < 70 * 2**30:
        pytest.skip("needs an 80 GB GPU")
    larger = {
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
    }
    for name, shape in (("model", QWEN3_1_7B), ("teacher", QWEN3_1_7B | larger)):
        AutoConfig.for_model("qwen3", **shape).save_pretrained(tmp_path / name)
        byte_tokenizer().save_pretrained(tmp_path / name)
    settings = [f"model.path={tmp_path}/model", "model.load_format=dummy", "trainer.learning_rate=1e-6"]
    settings += ["algorithm=distillation", f"teacher.path={tmp_path}/teacher", "teacher.load_format=dummy"]
    settings += ["engine.gpu_memory_utilization=0.8", "engine.max_model_len=4096", "trainer.offload=true"]
    rows = train(tmp_path / "run", *tiny_job(tiny, tmp_path / "sevens.jsonl"), *settings, "steps=3")
    assert all(row["train/grad_norm"] > 0 and row["train/teacher_kl"] > 0 for row in rows[1:])
    assert rows[-1]["val/teacher_kl"] > 0
