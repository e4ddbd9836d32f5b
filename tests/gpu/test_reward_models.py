"""Reward models that take turns on a GPU with an engine that fills it."""

import pytest
import torch
from transformers import AutoConfig

from tests.gpu.test_jobs import QWEN3_1_7B
from tests.jobs import tiny_job, train
from tests.models import VOCAB, byte_tokenizer
from tests.reward_models import (
    JUDGE_SETTINGS,
    ReferenceClassifier,
    judged,
    save_classifier,
    save_judge,
    saved_samples,
)

pytestmark = pytest.mark.gpu


def test_a_classifier_and_a_judge_share_the_card_with_an_engine_at_80_percent(tiny, tmp_path):
    """The policy's KV and the judge's each fill their share, so the run fails if both are ever awake."""
    if torch.cuda.get_device_properties(0).total_memory < 70 * 2**30:
        pytest.skip("needs an 80 GB GPU")
    narrow = {"vocab_size": VOCAB, "hidden_size": 256, "intermediate_size": 512}  # with the same KV
    AutoConfig.for_model("qwen3", **QWEN3_1_7B | narrow).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    classifier = save_classifier(tmp_path / "classifier", "llama", pad_token_id=300)
    judge = save_judge(tmp_path / "judge", num_hidden_layers=32, max_position_embeddings=16_384)
    settings = [f"model.path={tmp_path}/model", "model.load_format=dummy", "trainer.learning_rate=1e-6"]
    settings += ["engine.gpu_memory_utilization=0.8", "engine.max_model_len=4096", "steps=2"]
    settings += ["reward=[classifier,judge]", f"classifier.path={classifier}", "classifier.dtype=float32"]
    settings += [
        f"judge.path={judge}",
        *JUDGE_SETTINGS,
        "scoring.on_failure=0",
        "scoring.max_failed_fraction=1",
    ]
    metrics = train(tmp_path / "run", *tiny_job(tiny, tmp_path / "sevens.jsonl"), *settings)
    assert all(row["train/grad_norm"] > 0 for row in metrics[1:])
    assert max(row["mismatch/logprob_abs_mean"] for row in metrics[1:]) < 0.03

    reference, rows = ReferenceClassifier(classifier), saved_samples(tmp_path / "run")
    assert any(row["rewards"]["judge"] for row in rows)
    for row in rows:
        logit = reference.of_chat(row["prompt"], row["response"]).item()
        assert row["rewards"] == {
            "classifier": pytest.approx(logit, abs=1e-3),
            "judge": judged(row["response"]) or 0,
        }
