"""SFT teaches a form of answer, and RL then rewards right answers in that form, all on one `Policy`.

Usage: python examples/sft_then_rl.py [MODEL] [--steps N] [--learning-rate R]
"""

import argparse
import random
from statistics import fmean

from rollout import Policy, SamplingParams, TokenSequence

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=6, help="of each stage")
parser.add_argument("--learning-rate", type=float, default=5e-5, help="of SFT; RL takes a tenth")
options = parser.parse_args()
rng = random.Random(0)


def problem() -> tuple[list[dict[str, str]], str]:
    first, second = rng.randrange(10, 80), rng.randrange(1, 10)
    return [{"role": "user", "content": f"What is {first} plus {second}?"}], f"Sum: {first + second}"


with Policy(options.model, {"engine.max_model_len": 128}) as policy:
    for step in range(options.steps):
        problems = [problem() for _ in range(16)]
        chats = [[*prompt, {"role": "assistant", "content": answer}] for prompt, answer in problems]
        sequences = [TokenSequence.from_messages(chat, policy.tokenizer) for chat in chats]
        policy.forward_backward(sequences, loss="cross_entropy")
        metrics = policy.optim_step(learning_rate=options.learning_rate)
        print(f"SFT step {step + 1}  loss {metrics['train/loss']:.3f}")

    # The engine starts at the first generation, and gets the weights that SFT left.
    for step in range(options.steps):
        prompts, answers = zip(*(problem() for _ in range(8)), strict=True)
        groups = policy.generate(prompts, SamplingParams(n=8, max_tokens=12))
        sequences, means = [], []
        for group, answer in zip(groups, answers, strict=True):
            rewards = [float(sample.text == answer) for sample in group.samples]
            means.append(fmean(rewards))
            sequences += [
                TokenSequence.from_sample(group.prompt_ids, sample, advantages=reward - means[-1])
                for sample, reward in zip(group.samples, rewards, strict=True)
            ]
        policy.forward_backward(sequences, loss="clipped")
        metrics = policy.optim_step(learning_rate=options.learning_rate / 10)
        gap = metrics["mismatch/logprob_abs_mean"]
        print(f"RL step {step + 1}  reward {fmean(means):.3f}  log-prob gap {gap:.1e}")
