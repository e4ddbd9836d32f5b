"""DPO: the model learns to prefer a bare number to a wordy reply. It starts no engine.

Usage: python examples/dpo.py [MODEL] [--steps N] [--learning-rate R] [--output FOLDER]
"""

import argparse
import random

import torch

from rollout import Policy, TokenSequence

BETA = 0.1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--learning-rate", type=float, default=5e-6)
parser.add_argument("--output", default="outputs/dpo")
options = parser.parse_args()
rng = random.Random(0)


def preference_pair(policy: Policy) -> list[TokenSequence]:
    """The chosen reply, then the rejected one."""
    first, second = rng.randrange(10, 80), rng.randrange(1, 10)
    question = {"role": "user", "content": f"What is {first} plus {second}?"}
    replies = f"{first + second}", f"Well, I think that it is {first + second}."
    chats = [[question, {"role": "assistant", "content": reply}] for reply in replies]
    return [TokenSequence.from_messages(chat, policy.tokenizer) for chat in chats]


def dpo_loss(sequences: list[TokenSequence], logprobs: list[torch.Tensor]) -> tuple[torch.Tensor, dict]:
    reference = torch.tensor([sequence.reference_logprobs.sum() for sequence in sequences])
    log_ratios = torch.stack([each.sum() for each in logprobs]) - reference
    margins = BETA * (log_ratios[0::2] - log_ratios[1::2])
    return -torch.nn.functional.logsigmoid(margins).mean(), {"margin": margins}


with Policy(options.model) as policy:
    data = [sequence for _ in range(8 * options.steps) for sequence in preference_pair(policy)]
    # The starting model is the reference, so its log-probs are taken once, before any step.
    reference = policy.logprobs(data)
    data = [each.with_columns(reference_logprobs=own) for each, own in zip(data, reference, strict=True)]

    for step in range(options.steps):
        policy.forward_backward_custom(data[16 * step : 16 * (step + 1)], dpo_loss)
        metrics = policy.optim_step(learning_rate=options.learning_rate)
        print(f"step {step + 1}  loss {metrics['train/loss']:.4f}  margin {metrics['loss/margin']:.3f}")
    policy.save(options.output)
