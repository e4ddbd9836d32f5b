"""`rollout train algorithm=sft`, as a user runs it. tests/trainers checks its losses against TRL's."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from rollout.cli.main import main
from tests.jobs import ROLLOUT, read_metrics, run
from tests.models import EOS, load_reference


def write_rows(path, numbers, answer):
    path.write_text(
        "\n".join(json.dumps({"question": f"Q{number}?", "answer": answer}) for number in numbers)
    )
    return path


@pytest.mark.thorough
def test_a_run_with_named_sets_and_a_reward_learns_and_keeps_its_best(tiny, tmp_path):
    sets = {"short": ([100, 101], "7"), "long": ([102], "Seven, so 7")}
    files = [
        f"+data.val.{name}={write_rows(tmp_path / f'{name}.jsonl', *rows)}" for name, rows in sets.items()
    ]
    out = tmp_path / "run"
    shown = run(
        [
            *(*ROLLOUT, "train", "algorithm=sft", f"model.path={tiny(tokenizer=True)}", f"output_dir={out}"),
            *(f"data.train={write_rows(tmp_path / 'train.jsonl', range(24), '7')}", *files),
            *("steps=8", "validation.every=4", "trainer.learning_rate=3e-3", "checkpoint.best=val/loss"),
            *("reward=exact", "sampling.max_tokens=4", "device=cpu"),
        ]
    )
    rows = read_metrics(out)
    assert rows[-1]["train/loss"] < rows[1]["train/loss"] / 4
    assert (rows[0]["val/short/reward/mean"], rows[-1]["val/short/reward/mean"]) == (0, 1)
    assert f"step 8/8  loss {rows[-1]['train/loss']:.4f}" in shown
    assert f"held-out loss {rows[-1]['val/loss']:.4f}" in shown

    best = min((row for row in rows if "val/loss" in row), key=lambda row: row["val/loss"])
    folder = out / "checkpoints/best"
    assert json.loads((folder / "best.json").read_text())["step"] == best["step"]
    model, tokenizer, losses = load_reference(folder), AutoTokenizer.from_pretrained(folder), {}
    for name, (numbers, answer) in sets.items():
        reply = [*tokenizer.encode(answer, add_special_tokens=False), EOS]
        ids = torch.tensor([tokenizer.encode(f"Q{number}?\n") + reply for number in numbers])
        logprobs = model(ids[:, :-1]).logits.log_softmax(-1).gather(2, ids[:, 1:, None])
        losses[name] = -logprobs[:, -len(reply) :].flatten()
        assert best[f"val/{name}/loss"] == pytest.approx(losses[name].mean().item(), rel=1e-4)
    assert best["val/loss"] == pytest.approx(torch.cat([*losses.values()]).mean().item(), rel=1e-4)

    assert main(["report", str(tmp_path), "-o", str(tmp_path / "all.html")]) == 0
    assert "<th>val/loss</th>" in (tmp_path / "all.html").read_text()
    report = (out / "report.html").read_text()
    assert "Loss, in nats per token" in report and "Loss on long" in report
