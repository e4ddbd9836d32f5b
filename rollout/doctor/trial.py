"""Starts an engine on a small random model, and tries its kernels and a sleep cycle."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from rollout.doctor.findings import Finding, judged
from rollout.engine.engine import Engine
from rollout.ops.self_check import REMEDY
from rollout.types import SamplingParams

MODEL = {
    "model_type": "qwen3",
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 256,
}


def check_engine(device: torch.device, backend: str = "auto") -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        engine = Engine(
            folder,
            device=device,
            backend=backend,
            load_format="dummy",
            max_batch_size=32,
            poison_on_wake=True,
        )
    with engine:
        if device.type == "cuda":
            for result in engine.kernel_results():
                yield judged(
                    result.name, result.passed, f"error {result.error:.1e}, limit {result.limit:.1e}", REMEDY
                )
        else:
            yield Finding("kernels", "skipped", "the CPU runs the reference ops themselves")

        prompts, params = [list(range(70)), [1, 2, 3]], SamplingParams(n=10, max_tokens=20, seed=0)
        before = engine.generate(prompts, params)
        engine.sleep(1)
        engine.wake_up()
        is_same = engine.generate(prompts, params) == before
        is_sound = all(sample.finish_reason != "error" for group in before for sample in group.samples)
        detail = "the same output after a wake" if is_same and is_sound else "wrong output"
        yield judged("sleep cycle", is_same and is_sound, detail, f"Do not train on this machine. {REMEDY}")
        unowned = engine.audit()
        yield judged("wake policies", not unowned, "; ".join(unowned) or "every tensor has one", REMEDY)
