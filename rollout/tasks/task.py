"""A run's prompts and reward, all checked and tokenized before any model loads."""

import hashlib
import json
import logging
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rollout.config import DataConfig, TrainConfig
from rollout.engine.text import TextCodec
from rollout.errors import RolloutError, require_choice
from rollout.tasks import arithmetic
from rollout.tasks.examples import Example, read_examples
from rollout.tasks.rewards import REWARDS, Reward

logger = logging.getLogger(__name__)
FILE_MAX_TOKENS = 256


@dataclass(frozen=True)
class Problem:
    prompt_ids: list[int]
    example: Example


@dataclass(frozen=True)
class Task:
    train: list[Problem]
    val: list[Problem]
    reward: Reward
    max_tokens: int

    @cached_property
    def longest(self) -> Problem:
        return max(self.train + self.val, key=lambda problem: len(problem.prompt_ids))

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for problems in (self.train, self.val):
            for problem in problems:
                digest.update(json.dumps([problem.prompt_ids, problem.example.answer]).encode())
            digest.update(b"\n")
        return digest.hexdigest()

    def problems_for(self, step: int, count: int, seed: int) -> list[Problem]:
        """A function of its arguments alone. Steps count from 1, and each epoch is a new shuffle."""
        places = [divmod(place, len(self.train)) for place in range((step - 1) * count, step * count)]
        orders = {
            epoch: random.Random(f"{seed} {epoch}").sample(self.train, len(self.train))
            for epoch in {epoch for epoch, _ in places}
        }
        return [orders[epoch][index] for epoch, index in places]


def load_task(config: TrainConfig, text: TextCodec) -> Task:
    require_choice("reward", config.reward, REWARDS)
    if text.tokenizer is None:
        raise RolloutError(f"{config.model.path} has no tokenizer, which training needs. Add its files.")
    data, reward = config.data, REWARDS[config.reward]
    if data.train is None:
        raise RolloutError("This recipe needs a value for data.train: a JSONL file.")
    is_built_in = data.train == arithmetic.NAME
    system_prompt = (
        arithmetic.SYSTEM_PROMPT if is_built_in and data.system_prompt is None else data.system_prompt
    )

    def prepare(example: Example) -> Problem:
        prompt = example.prompt
        if isinstance(prompt, str) and text.tokenizer.chat_template:
            prompt = [{"role": "user", "content": prompt}]
        if system_prompt and isinstance(prompt, str):  # a base model
            prompt = f"{system_prompt}\n\n{prompt}"
        elif system_prompt and isinstance(prompt, list) and prompt[0].get("role") != "system":
            prompt = [{"role": "system", "content": system_prompt}, *prompt]
        try:
            reward("", example.answer)
            return Problem(text.encode(prompt, data.chat_template_options).tolist(), example)
        except RolloutError as error:
            raise RolloutError(f"{example.origin}: {error}") from None

    train, val = _split(
        arithmetic.examples() if is_built_in else read_examples(Path(data.train).expanduser()), data
    )
    max_tokens = config.sampling.max_tokens or (arithmetic.MAX_TOKENS if is_built_in else FILE_MAX_TOKENS)
    return Task([*map(prepare, train)], [*map(prepare, val)], reward, max_tokens)


def _split(examples: list[Example], data: DataConfig) -> tuple[list[Example], list[Example]]:
    if data.val is not None:
        val = read_examples(Path(data.val).expanduser())
        if len(val) > data.val_size:
            logger.warning(
                "Validating on the first %d of %d rows; see data.val_size.", data.val_size, len(val)
            )
        return examples, val[: data.val_size]
    # By prompt, so that a repeated row cannot be on both sides; and the same for every seed.
    by_prompt = {json.dumps(example.prompt): example for example in examples}
    if len(by_prompt) < 2:
        raise RolloutError(
            f"{data.train} has one prompt, so none can be held out. Add more, or set data.val."
        )
    held_out = random.Random(0).sample(list(by_prompt), min(data.val_size, max(1, len(by_prompt) // 4)))
    val = [by_prompt.pop(key) for key in held_out]
    return [example for example in examples if json.dumps(example.prompt) in by_prompt], val
