"""A run's prompts and reward, all checked and tokenized before any model loads."""

import hashlib
import json
import logging
import random
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

import numpy as np

from rollout.chat.replies import Schemas
from rollout.chat.templates import ChatFormat
from rollout.config import DataConfig, TrainConfig
from rollout.engine.text import TextCodec
from rollout.errors import RolloutError
from rollout.tasks import arithmetic
from rollout.tasks.data.examples import Example, read_examples
from rollout.tasks.episodes.dialogue import find_episode_code, tool_schemas
from rollout.tasks.rewards.built_in import AGAINST_ANSWER, gsm8k
from rollout.tasks.rewards.sources import RewardSource, find_rewards
from rollout.tasks.user_code import UserCode

logger = logging.getLogger(__name__)
FILE_MAX_TOKENS = 256


@dataclass(frozen=True, slots=True, eq=False)
class Problem:
    prompt_ids: np.ndarray
    example: Example


@dataclass(frozen=True)
class Task:
    train: list[Problem]
    val: list[Problem]
    rewards: list[RewardSource]
    max_tokens: int
    chat: ChatFormat | None = None
    episode_code: list[UserCode] = field(default_factory=list)
    tools: Schemas = ()
    started: datetime = field(default_factory=datetime.now)
    """What the chat template takes the time to be."""
    _orders: dict[tuple[int, int], list[Problem]] = field(default_factory=dict, init=False)

    @property
    def user_code(self) -> list[UserCode]:
        return [source.code for source in self.rewards if source.code] + self.episode_code

    @cached_property
    def longest(self) -> Problem:
        return max(self.train + self.val, key=lambda problem: len(problem.prompt_ids))

    @cached_property
    def columns(self) -> list[str]:
        return list({name: None for problem in self.train + self.val for name in problem.example.row})

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        reads_columns = any(source.code or source.setting == "environment" for source in self.rewards)
        for problems in (self.train, self.val):
            for problem in problems:
                digest.update(json.dumps([problem.prompt_ids.tolist(), problem.example.answer]).encode())
                if reads_columns:
                    digest.update(json.dumps(problem.example.row, default=str).encode())
            digest.update(b"\n")
        return digest.hexdigest()

    def problems_after(self, used: int, count: int, seed: int) -> list[Problem]:
        """A function of its arguments alone. Each epoch is a new shuffle."""
        places = [divmod(place, len(self.train)) for place in range(used, used + count)]
        return [self._order(seed, epoch)[index] for epoch, index in places]

    def _order(self, seed: int, epoch: int) -> list[Problem]:
        """The latest is kept, as shuffling a large dataset at every step would be slow."""
        if (seed, epoch) not in self._orders:
            self._orders.clear()
            self._orders[seed, epoch] = random.Random(f"{seed} {epoch}").sample(self.train, len(self.train))
        return self._orders[seed, epoch]


def load_task(config: TrainConfig, text: TextCodec, context_length: int, started: datetime) -> Task:
    rewards = find_rewards(config.reward, config.reward_weights)
    if text.tokenizer is None:
        raise RolloutError(f"{config.model.path} has no tokenizer, which training needs. Add its files.")
    data, episode_code = config.data, find_episode_code(config)
    if episode_code and not text.tokenizer.chat_template:
        raise RolloutError(
            f"{config.model.path} has no chat template, which episodes need. Use a chat model."
        )
    text.pin_time(started)
    chat, tools = ChatFormat(text, data.chat_template_options), tool_schemas(config, episode_code)
    if data.train is None:
        raise RolloutError("This recipe needs a value for data.train: your training file.")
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
            if example.answer is None and AGAINST_ANSWER.keys() & config.reward:
                raise RolloutError(
                    f"It has no answer. Fill one in, or name its column with data.answer_key. "
                    f"Its keys are {list(example.row)}."
                )
            if "gsm8k" in config.reward:
                gsm8k("", example.answer or "")
            return Problem(
                text.encode(prompt) if isinstance(prompt, str) else chat.prompt_ids(prompt, tools), example
            )
        except RolloutError as error:
            raise RolloutError(f"{example.origin}: {error}") from None

    train, val = _split(arithmetic.examples() if is_built_in else _read(data.train, data), data)
    max_tokens = config.sampling.max_tokens or (arithmetic.MAX_TOKENS if is_built_in else FILE_MAX_TOKENS)
    fitting = [
        _without_overlong([*map(prepare, each)], data, max_tokens, context_length) for each in (train, val)
    ]
    return Task(fitting[0], fitting[1], rewards, max_tokens, chat, episode_code, tools, started)


def _read(source: str, data: DataConfig) -> list[Example]:
    return list(read_examples(source, data.prompt_key, data.answer_key))


def _without_overlong(
    problems: list[Problem], data: DataConfig, max_tokens: int, context_length: int
) -> list[Problem]:
    """A prompt is never truncated: it would no longer be the question that its answer belongs to."""
    limit = min(context_length - max_tokens, data.max_prompt_tokens or context_length)
    overlong = [problem for problem in problems if len(problem.prompt_ids) > limit]
    if not overlong:
        return problems
    first = overlong[0]
    if limit == data.max_prompt_tokens:
        cause, remedy = f"is past data.max_prompt_tokens={limit}", "Raise that"
    else:
        cause = f"and {max_tokens} new ones pass the context length of {context_length}"
        remedy = "Lower sampling.max_tokens, raise engine.max_model_len if the model allows"
    summary = (
        f"{first.example.origin}: a prompt of {len(first.prompt_ids)} tokens {cause}. "
        f"In all, {len(overlong)} of {len(problems)} are too long."
    )
    if len(overlong) == len(problems):
        raise RolloutError(f"{summary} {remedy}, or shorten the prompts.")
    if data.overlong == "error":
        raise RolloutError(f"{summary} {remedy}, or set data.overlong=drop.")
    logger.warning("%s They are left out.", summary)
    return [problem for problem in problems if len(problem.prompt_ids) <= limit]


def _split(examples: list[Example], data: DataConfig) -> tuple[list[Example], list[Example]]:
    if data.val is not None:
        val = _read(data.val, data)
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
