"""The RL workloads, drawn the same way on every run."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rollout.types import SamplingParams


@dataclass(frozen=True)
class Recipe:
    prompts: int
    samples: int
    prompt_tokens: int
    draw_length: Callable[[random.Random], int]


RECIPES = {
    "math": Recipe(64, 8, 256, lambda rng: min(4096, max(16, int(rng.lognormvariate(6.2, 0.8))))),
    "long-prompt": Recipe(32, 16, 4096, lambda rng: 256),
    "tail": Recipe(1, 8, 256, lambda rng: 1024),
    "long-response": Recipe(1, 2, 256, lambda rng: 32_768),
}
RECORDED = "recorded"
# GSM8K's questions (MIT licence) and SmolLM2-1.7B-Instruct's answers to them, as that model's token ids.
RECORDED_FILE = Path(__file__).with_name("recorded.jsonl")
NAMES = (*RECIPES, RECORDED)
WARM_UP = {"samples": 64, "length": 128}  # the cut that compiles a trainer's kernels


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]
    lengths: list[list[int]]
    """For each prompt, its samples' lengths. They stand for where an EOS would fall."""
    rewards: list[list[float]] | None = None

    def rewards_of(self, prompt: int) -> list[float]:
        """Unless they were recorded, each first sample is the right one."""
        if self.rewards is not None:
            return self.rewards[prompt]
        return [float(sample == 0) for sample in range(len(self.lengths[prompt]))]

    @property
    def output_tokens(self) -> int:
        return sum(map(sum, self.lengths))

    def requests(self, params: SamplingParams) -> tuple[list[list[int]], list[SamplingParams]]:
        """Every sample as a request of its own, the way that trainers send them."""
        pairs = [
            (prompt, length)
            for prompt, each in zip(self.prompts, self.lengths, strict=True)
            for length in each
        ]
        settings = [replace(params, n=1, max_tokens=length, ignore_eos=True) for _, length in pairs]
        return [prompt for prompt, _ in pairs], settings

    def cut(self, samples: int, length: int) -> Self:
        prompts = max(1, samples // len(self.lengths[0]))
        lengths = [[min(each, length) for each in group] for group in self.lengths[:prompts]]
        return replace(self, name=f"{self.name}, cut", prompts=self.prompts[:prompts], lengths=lengths)


def draw_workload(name: str, vocab_size: int, prompt_scale: float = 1.0) -> Workload:
    if name == RECORDED:
        return _read_recorded(vocab_size, prompt_scale)
    recipe, rng = RECIPES[name], random.Random(0)
    prompts = [
        [rng.randrange(1000, 150_000) % vocab_size for _ in range(recipe.prompt_tokens)]
        for _ in range(max(1, round(recipe.prompts * prompt_scale)))
    ]
    return Workload(
        name, prompts, [[recipe.draw_length(rng) for _ in range(recipe.samples)] for _ in prompts]
    )


def _read_recorded(vocab_size: int, prompt_scale: float) -> Workload:
    """A scale above 1 repeats the groups, with shifted ids so that they share no prefix."""
    recorded = [json.loads(line) for line in RECORDED_FILE.read_bytes().splitlines()]
    prompts, lengths, rewards = [], [], []
    for number in range(max(1, round(len(recorded) * prompt_scale))):
        shift, index = divmod(number, len(recorded))
        prompts.append([(token + shift) % vocab_size for token in recorded[index]["prompt_ids"]])
        lengths.append([len(sample) for sample in recorded[index]["samples"]])
        rewards.append([float(reward) for reward in recorded[index]["rewards"]])
    return Workload(RECORDED, prompts, lengths, rewards)
