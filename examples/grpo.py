"""GRPO by hand: SmolLM2 learns to get to the answer of a sum within 16 tokens.

Usage: python examples/grpo.py [MODEL] [--steps N] [--workers N]
"""

import argparse
import random
import re
from statistics import fmean, stdev

from rollout import Policy, SamplingParams, TokenSequence

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=15)
parser.add_argument("--workers", type=int, default=1)
options = parser.parse_args()

rng = random.Random(0)
sums = [(first, second) for first in range(10, 80) for second in range(1, 10)]
rng.shuffle(sums)
held_out, training = sums[:64], sums[64:]


def prompt(first: int, second: int) -> list[dict[str, str]]:
    question = f"What is {first} plus {second}?"
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


def reward(pair: tuple[int, int], text: str) -> float:
    return float(re.findall(r"\d+", text)[-1:] == [str(sum(pair))])


def held_out_reward(policy: Policy) -> float:
    greedy = SamplingParams(temperature=0, max_tokens=16)
    groups = policy.generate([prompt(*pair) for pair in held_out], greedy)
    return fmean(reward(pair, group.samples[0].text) for pair, group in zip(held_out, groups, strict=True))


with Policy(options.model, {"workers": options.workers, "engine.max_model_len": 128}) as policy:
    print(f"held-out reward before: {held_out_reward(policy):.3f}")
    for step in range(options.steps):
        batch = rng.sample(training, 8)
        groups = policy.generate([prompt(*pair) for pair in batch], SamplingParams(n=8, max_tokens=16))

        sequences, means = [], []
        for pair, group in zip(batch, groups, strict=True):
            rewards = [reward(pair, sample.text) for sample in group.samples]
            means.append(fmean(rewards))
            for sample, own in zip(group.samples, rewards, strict=True):
                advantage = (own - means[-1]) / (stdev(rewards) + 1e-6)
                sequences.append(TokenSequence.from_sample(group.prompt_ids, sample, advantages=advantage))

        policy.forward_backward(sequences, loss="clipped")
        metrics = policy.optim_step(learning_rate=2e-5 * (1 - step / options.steps))
        gap = metrics["mismatch/logprob_abs_mean"]
        print(f"step {step + 1}  reward {fmean(means):.3f}  log-prob gap {gap:.1e}")
    print(f"held-out reward after: {held_out_reward(policy):.3f}")
