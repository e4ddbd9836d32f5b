"""The log-prob gap that each use of FP8, and int4, opens between the engine and transformers in fp32."""

import argparse

import torch
from transformers import AutoModelForCausalLM

from rollout import Engine, SamplingParams

QUESTIONS = [
    "Explain why the sky is blue.",
    "A train goes 60 km in 45 minutes. How fast is it? Think step by step.",
    "Write a Python function that reverses a string.",
    "Tell a short story about a lighthouse.",
]
SETTINGS: dict[str, dict[str, str]] = {
    "none": {},
    "KV cache": {"kv_cache_dtype": "fp8"},
    "weights": {"quantization": "fp8"},
    "both": {"kv_cache_dtype": "fp8", "quantization": "fp8"},
    "int4 weights": {"quantization": "int4"},
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    exact = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [[{"role": "user", "content": each}] for each in QUESTIONS]
    for label, options in SETTINGS.items():
        with Engine(name, max_model_len=256, max_batch_size=16, **options) as engine:
            groups = engine.generate(prompts, SamplingParams(n=4, max_tokens=64, seed=0))
        gaps = []
        for group in groups:
            for sample in group.samples:
                ids, count = torch.tensor([group.prompt_ids + sample.token_ids[:-1]]), len(sample.token_ids)
                logprobs = exact(ids).logits[0, -count:].log_softmax(-1)[range(count), sample.token_ids]
                gaps.append((logprobs - torch.tensor(sample.logprobs)).abs())
        every = torch.cat(gaps)
        print(f"{label}: mean {every.mean():.2g}, largest {every.max():.2g}, over {len(every)} tokens")


if __name__ == "__main__":
    main()
