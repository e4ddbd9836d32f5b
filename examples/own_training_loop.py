"""The engine inside a plain PyTorch loop: REINFORCE that teaches a model to answer with digits.

Usage: python examples/own_training_loop.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from rollout import Engine, SamplingParams

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
engine = Engine(name, max_model_len=256, gpu_memory_utilization=0.5)
engine.sleep(level=2)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(engine.device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5)

for step in range(5):
    engine.wake_up(tags=["weights"])
    engine.update_weights(model.named_parameters())
    engine.wake_up(tags=["kv_cache"])  # a large model would first move to the host
    prompt = [{"role": "user", "content": "Name a number."}]
    [group] = engine.generate([prompt], SamplingParams(n=8, max_tokens=12, seed=step))
    engine.sleep(level=2)

    rewards = torch.tensor(
        [sum(map(str.isdigit, each.text)) / max(1, len(each.text)) for each in group.samples]
    )
    gap = 0.0
    for sample, advantage in zip(group.samples, rewards - rewards.mean(), strict=True):
        ids = torch.tensor(group.prompt_ids + sample.token_ids, device=engine.device)
        start = len(group.prompt_ids)
        # Rounded as the engine's are. In fp32, small updates would make this another policy.
        weights = {key: weight.to(engine.dtype) for key, weight in model.named_parameters()}
        logits = torch.func.functional_call(model, weights, ids[None, :-1]).logits[0, start - 1 :].float()
        logprobs = logits.log_softmax(-1).gather(1, ids[start:, None])[:, 0]
        (-advantage * logprobs.mean()).backward()
        gap = max(gap, (logprobs.detach().cpu() - torch.tensor(sample.logprobs)).abs().mean().item())
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}  reward {rewards.mean():.3f}  log-prob gap {gap:.1e}")
