"""On-policy distillation from a teacher."""

import json
import shutil

import pytest
import torch

from rollout import RolloutError
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare
from rollout.tracking.health import Health
from tests.jobs import tiny_job, train
from tests.models import TOKENIZER_SIZE, load_reference
from tests.training.conftest import episodes_of, groups_from
from tests.training.test_gradients import train_and_keep_gradients


def drawable_logprobs(model, prompt_ids, token_ids):
    ids = torch.tensor([prompt_ids + token_ids[:-1]], device=model.device)
    logits = model(ids).logits[0, len(prompt_ids) - 1 :, :TOKENIZER_SIZE].float()
    return logits.log_softmax(-1)[range(len(logits)), token_ids]


def sampled_reverse_kl(student, teacher, groups):
    """Its mean, and the gradient by each parameter."""
    gaps, terms = [], []
    for group in groups:
        for sample in group.samples:
            ours, theirs = (
                drawable_logprobs(model, group.prompt_ids, sample.token_ids) for model in (student, teacher)
            )
            gaps.append((ours - theirs).detach())
            terms.append(gaps[-1] * ours)
    torch.cat(terms).mean().backward()
    gradients = {name: parameter.grad.float().cpu() for name, parameter in student.named_parameters()}
    return torch.cat(gaps).mean().item(), gradients


@pytest.mark.parametrize(
    ("student", "teacher"), [("qwen3", "llama"), ("qwen3", "qwen3_next"), ("gemma3", "gemma3")]
)
def test_the_gradient_is_that_of_the_reverse_kl_over_the_ids_that_can_be_drawn(build, tiny, student, teacher):
    folders = tiny(student, tokenizer=True), tiny(teacher, seed=1, vocab_size=384)
    settings = [f"model.path={folders[0]}", f"teacher.path={folders[1]}", "trainer.max_grad_norm=1e9"]
    trainer, groups = build("algorithm=distillation", *settings), groups_from(load_reference(folders[0]))
    kl, gradients = sampled_reverse_kl(*map(load_reference, folders), groups)
    expected = pytest.approx(kl, abs=1e-4)
    sequences = [episode.sequences[0] for group in episodes_of(groups) for episode in group]
    assert trainer.evaluate(sequences)["teacher_kl"] == expected
    metrics, found = train_and_keep_gradients(trainer, groups)
    assert metrics["train/teacher_kl"] == expected
    assert metrics["mismatch/logprob_abs_max"] < 1e-4
    torch.testing.assert_close(found, gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.thorough
def test_the_fused_head_leaves_out_the_same_ids(build, tiny, device, fused_dtype):
    folders = tiny("llama", tokenizer=True), tiny("llama", seed=1, vocab_size=384)
    settings = [f"model.path={folders[0]}", f"teacher.path={folders[1]}", "trainer.max_grad_norm=1e9"]
    trainer = build(
        "algorithm=distillation", *settings, f"model.dtype={fused_dtype}", "algorithm.importance_cap=null"
    )
    groups = groups_from(load_reference(folders[0]))[: 1 if device == "cpu" else None]
    metrics, found = train_and_keep_gradients(trainer, groups)
    _, expected = sampled_reverse_kl(*map(load_reference, folders), groups)
    assert trainer.trainer.network.is_fused
    assert not found["lm_head.weight"][TOKENIZER_SIZE:].any()
    assert metrics["mismatch/logprob_abs_mean"] < (1e-4 if device == "cpu" else 0.03)
    if device == "cpu":
        return torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    _, rounded = sampled_reverse_kl(
        *(load_reference(each, torch.bfloat16, device) for each in folders), groups
    )
    for name, exact in expected.items():
        assert (found[name] - exact).norm() <= 1.5 * (rounded[name] - exact).norm(), name


def test_a_teacher_that_does_not_fit_is_refused_before_a_model_loads(tiny, tmp_path):
    swapped = shutil.copytree(tiny(tokenizer=True), tmp_path / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    refusals = {
        swapped: "needs the same tokenizer.*for 'a', 'b'",
        tiny(): "no tokenizer",
        tiny(tokenizer=True, max_position_embeddings=12): "at most 12 tokens",
        tmp_path / "absent": "teacher.path=.*absent cannot be used",
    }
    job = [*tiny_job(tiny, tmp_path / "data.jsonl"), "algorithm=distillation"]
    for folder, message in refusals.items():
        with pytest.raises(RolloutError, match=message):
            prepare(load_config("train", TrainConfig, [*job, f"teacher.path={folder}"]))


@pytest.mark.thorough
def test_a_run_lowers_the_held_out_kl_and_keeps_its_best_model(tiny, tmp_path, device):
    teacher, run = tiny("llama", seed=1, tokenizer=True), tmp_path / "run"
    job = [*tiny_job(tiny, tmp_path / "data.jsonl"), "algorithm=distillation", f"teacher.path={teacher}"]
    job += [f"device={device}", f"workers={2 if device == 'cpu' else 1}", "reward=null", "validation.n=16"]
    job += ["steps=6", "validation.every=3", "checkpoint.weights_every=4"]
    rows = train(run, *job, "checkpoint.best=val/teacher_kl", "checkpoint.best_is=lowest")
    kls = {row["step"]: row["val/teacher_kl"] for row in rows if "val/teacher_kl" in row}
    assert list(kls) == [0, 3, 6]
    assert 0 < kls[6] < 0.8 * kls[0]
    assert not any("reward/mean" in row for row in rows)

    folder = run / "checkpoints"
    assert sorted(path.name for path in folder.iterdir()) == ["best", "step-6", "weights-4"]
    record = json.loads((folder / "best/best.json").read_text())
    assert (record["step"], record["value"]) == (6, min(kls.values()))
    best, last, earlier = (load_reference(folder / name) for name in ("best", "step-6", "weights-4"))
    torch.testing.assert_close(best.state_dict(), last.state_dict(), atol=0, rtol=0)
    assert not earlier.lm_head.weight.equal(last.lm_head.weight)
    assert not [*folder.glob("best/optimizer"), *folder.glob("weights-4/optimizer")]


@pytest.mark.slow
def test_smollm2_comes_closer_to_its_larger_sibling(smollm2, tmp_path):
    teacher = "teacher.path=HuggingFaceTB/SmolLM2-360M-Instruct"
    rows = train(tmp_path, f"model.path={smollm2}", "algorithm=distillation", teacher)
    assert rows[-1]["val/teacher_kl"] < 0.7 * rows[0]["val/teacher_kl"]
    assert Health(rows).warnings == []
