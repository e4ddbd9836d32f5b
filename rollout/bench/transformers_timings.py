"""Times transformers' own batched generation, for comparison."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, GenerationConfig

from rollout.bench.engine_timings import timed
from rollout.bench.workloads import Workload


def random_model(model_config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    with device:
        model = AutoModelForCausalLM.from_config(model_config, dtype=dtype).eval()
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)  # and no EOS
    return model


def time_transformers(model: Any, workload: Workload) -> float:
    """One batch, which runs until its longest sample ends. It computes no log-probs."""
    rows = [
        prompt for prompt, lengths in zip(workload.prompts, workload.lengths, strict=True) for _ in lengths
    ]
    ids = torch.tensor(rows, device=model.device)

    def generate(tokens: int) -> None:
        # cuDNN's attention plans again for every new length, which would be most of the time.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens).cpu()

    generate(2)
    return timed(lambda: generate(max(map(max, workload.lengths))))
