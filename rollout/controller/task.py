"""A run's prompts and reward, all checked and tokenized before any model loads."""

import hashlib
import json
import logging
import random
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import chain

from rollout.chat.replies import Schemas
from rollout.chat.templates import ChatFormat
from rollout.config import DataConfig, EvalConfig, TrainConfig
from rollout.data import arithmetic
from rollout.data.examples import Example, RowReader
from rollout.data.held_out import Split
from rollout.data.prompts import Problem, PromptEncoder, PromptLimit, check_template, prompt_encoder
from rollout.data.source_figures import with_source_names
from rollout.data.splits import Sets, read_sets, row_reader
from rollout.data.supervised import same_chats, supervised_problems
from rollout.engine.text import TextCodec
from rollout.episodes.outline import Outline
from rollout.episodes.sources import find_episode_code, start_host, tool_schemas
from rollout.episodes.trial import try_episode
from rollout.errors import RolloutError, prefixed_errors
from rollout.images.marks import images_in
from rollout.rewards.built_in import AGAINST_ANSWER, gsm8k
from rollout.rewards.by_source import RewardsBySource, choose_by_source, find_all_rewards
from rollout.rewards.code_tests import with_tests
from rollout.rewards.passes import PassRule, find_pass_rule
from rollout.rewards.scored_task import ScoredTask
from rollout.rewards.sources import RewardSource, find_rewards
from rollout.training.algorithm.hooks import find_hook_code
from rollout.user_code import UserCode

logger = logging.getLogger(__name__)
FILE_MAX_TOKENS = 256
AGENT_CONTEXT = 16_384  # unless the model's is shorter, or engine.max_model_len is set


@dataclass(frozen=True)
class Task(ScoredTask):
    tools: Schemas = ()
    started: datetime = field(default_factory=datetime.now)
    """What the chat template takes the time to be."""
    val_max_tokens: int | None = None
    """If it is not `max_tokens`."""
    pass_rule: PassRule | None = None
    loss_code: UserCode | None = None
    advantage_code: UserCode | None = None
    split: Split = field(default_factory=Split)
    least_context: int = 0
    """For an agent, whose prompts are not known in advance."""
    shuffles: bool = True
    _orders: dict[tuple[int, int], list[Problem]] = field(default_factory=dict, init=False)

    @cached_property
    def context_length(self) -> int:
        """Enough for any prompt and its longest reply."""
        splits = [(self.train, self.max_tokens), (self.val, self.val_max_tokens or self.max_tokens)]
        if any(problem.tokens for problem in self.train):  # then only validation may sample
            splits = splits[1:] if self.rewards else []
        lengths = [len(problem.prompt_ids) + budget for problems, budget in splits for problem in problems]
        lengths += [len(each.tokens.token_ids) for each in self.train + self.val if each.tokens]
        return max(self.least_context, *lengths)

    @cached_property
    def has_images(self) -> bool:
        return any(images_in(problem.example.with_reference) for problem in self.train + self.val)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        readers = "environment", "judge", "code"
        reads_columns = any(source.code or source.setting in readers for source in self.rewards)
        for problems in (self.train, self.val):
            for problem in problems:
                digest.update(json.dumps([problem.prompt_ids.tolist(), problem.example.answer]).encode())
                for image in images_in(problem.example.with_reference):
                    digest.update(image.digest.encode())
                for array in problem.tokens or ():
                    digest.update(array.tobytes())
                if reads_columns:
                    digest.update(json.dumps(problem.example.row, default=str).encode())
                elif self.by_source.left_out:
                    digest.update(json.dumps(problem.example.data_source).encode())
            digest.update(b"\n")
        return digest.hexdigest()

    def problems_after(self, used: int, count: int, seed: int) -> list[Problem]:
        """A function of its arguments alone. Each epoch is a new shuffle, unless `shuffles` is off."""
        places = [divmod(place, len(self.train)) for place in range(used, used + count)]
        return [self._order(seed, epoch)[index] for epoch, index in places]

    def _order(self, seed: int, epoch: int) -> list[Problem]:
        """The latest is kept, as shuffling a large dataset at every step would be slow."""
        if not self.shuffles:
            return self.train
        if (seed, epoch) not in self._orders:
            self._orders.clear()
            self._orders[seed, epoch] = random.Random(f"{seed} {epoch}").sample(self.train, len(self.train))
        return self._orders[seed, epoch]


@dataclass(frozen=True)
class TaskReader:
    """How a run's data becomes problems. `migrate.py` has the one for runs of earlier releases."""

    split: Split | None = None
    """That of the run which is resumed, or whose held-out rows are evaluated."""

    def read_sets(
        self, data: DataConfig, reader: RowReader, with_train: bool, has_environment: bool
    ) -> tuple[Sets, Sets, Split]:
        return read_sets(data, reader, self.split, with_train, has_environment)

    def problems(
        self,
        examples: list[Example],
        dataset: str | None,
        encoder: PromptEncoder,
        config: TrainConfig,
        limit: PromptLimit,
    ) -> list[Problem]:
        problems = []
        for example in with_tests(examples, lambda each: "code" in config.rewards_of(each.data_source)):
            with prefixed_errors(f"{example.origin}: "):
                require_answer(example, own_rewards(example, config))
                problems.append(Problem(encoder.encode(example), example, dataset))
        return without_overlong(problems, limit)


def max_tokens_of(config: TrainConfig) -> int:
    default = arithmetic.MAX_TOKENS if config.data.train == arithmetic.NAME else FILE_MAX_TOKENS
    return config.sampling.max_tokens or default


def load_task(
    config: TrainConfig,
    text: TextCodec,
    context_length: int,
    started: datetime | None = None,
    reader: TaskReader | None = None,
) -> Task:
    started, reader = started or datetime.now(), reader or TaskReader()
    episode_code, is_agent = find_episode_code(config), bool(config.episodes.agent)
    # An agent's file is loaded later, once it has an endpoint.
    with (
        closing(start_host(config, episode_code)) if episode_code and not is_agent else nullcontext() as host
    ):
        data, outline = config.data, host.outline if host else Outline()
        _require_fitting_settings(config, outline)
        rewards = find_all_rewards(config)
        chat, tools = ChatFormat(text, data.chat_template_options), tool_schemas(config, host) if host else []
        encoder = prompt_encoder(config, text, chat, tools)
        check_template(config, chat, tools, has_episodes=bool(episode_code))
        text.pin_time(started)
        max_tokens = max_tokens_of(config)
        val_max_tokens = config.validation.max_tokens

        is_supervised = config.algorithm.is_supervised and not isinstance(config, EvalConfig)

        def problems_of(sets: Sets, limit: PromptLimit, is_sampled: bool) -> list[Problem]:
            problems = []
            for name, examples in sets.items():
                if is_sampled:
                    found = reader.problems(examples, name, encoder, config, limit)
                    examples = [problem.example for problem in found]
                if is_supervised:
                    found = supervised_problems(examples, name, encoder, data, context_length, is_sampled)
                problems += found
            return problems

        rows = row_reader(data, has_reset="reset" in outline.hooks or is_agent)
        train_sets, val_sets, split = reader.read_sets(
            data,
            replace(rows, reads_references=config.algorithm.is_supervised),
            with_train=not isinstance(config, EvalConfig),
            has_environment=bool(outline.class_name) or is_agent,
        )
        every_row = chain(*train_sets.values(), *val_sets.values())
        rewards, by_source = choose_by_source(config, rewards, every_row)
        pass_rule = _pass_rule(config, rewards, by_source)
        if (outline.class_name or is_agent) and "environment" not in config.all_rewards:
            # It alone reports a failed episode, which the others would score as if it were whole.
            rewards += find_rewards(["environment"], [0.0])
        limit = PromptLimit(data, context_length, max_tokens)
        train = problems_of(train_sets, limit, is_sampled=not is_supervised)
        if val_max_tokens:
            limit = PromptLimit(data, context_length, val_max_tokens, "validation.max_tokens")
        val = problems_of(val_sets, limit, is_sampled=bool(rewards) or not is_supervised)
        train, split = _without_held_out_tokens(train, val, split)
        train, val = with_source_names(train, val, config.reward_by_source)
        if host and outline.class_name:
            examples = [problem.example for problem in train or val]
            budget = max_tokens if train else val_max_tokens or max_tokens
            try_episode(host, examples, encoder, budget, config.episodes.timeout_s)
        return Task(
            train,
            val,
            rewards,
            max_tokens,
            chat,
            episode_code,
            tools,
            started,
            val_max_tokens,
            pass_rule,
            loss_code=find_hook_code("loss", config.algorithm.loss) if train and not is_supervised else None,
            advantage_code=find_hook_code("advantage", config.algorithm.advantage) if train else None,
            split=split.training_on(split.keys(problem.example for problem in train)),
            least_context=(config.engine.max_model_len or min(context_length, AGENT_CONTEXT))
            if is_agent
            else 0,
            shuffles=data.shuffle,
            by_source=by_source,
        )


def _pass_rule(
    config: TrainConfig, rewards: list[RewardSource], by_source: RewardsBySource
) -> PassRule | None:
    rule = find_pass_rule(config.validation, rewards, by_source)
    if rule is None and config.data.drop_solved and not isinstance(config, EvalConfig):
        raise RolloutError(
            "data.drop_solved needs to know which reward tells a right answer. Name it in "
            f"validation.pass_rewards. The rewards are {[source.name for source in rewards]}."
        )
    return rule


def _without_held_out_tokens(
    train: list[Problem], val: list[Problem], split: Split
) -> tuple[list[Problem], Split]:
    """Rows that are written differently can give the same tokens, as when one is already in the template."""
    held_out = set() if split.by_columns else {problem.encoded.key() for problem in val}
    twins = split.keys(problem.example for problem in train if problem.encoded.key() in held_out)
    twins |= split.keys(problem.example for problem in same_chats(train, val))
    if not (twins := twins - split.trained):
        return train, split
    kept = [problem for problem in train if split.key(problem.example) not in twins]
    if not kept:
        raise RolloutError(
            "Every prompt of data.train has the tokens of a held-out one. Give another data.val."
        )
    logger.warning(
        "%d training rows have the tokens of a held-out prompt, and are left out.", len(train) - len(kept)
    )
    return kept, split.holding_out(twins)


def _require_fitting_settings(config: TrainConfig, outline: Outline) -> None:
    if config.episodes.agent:
        return
    if "environment" in config.all_rewards and not outline.gives_reward:
        raise RolloutError(
            "reward=environment needs episodes.environment, or a class with get_reward in episodes.tools, "
            "or episodes.agent."
        )
    if outline.gives_reward and config.all_rewards and "environment" not in config.all_rewards:
        raise RolloutError(
            f"The rewards of {outline.class_name} and reward=environment go together. Add environment to "
            "reward; to leave it out of the sum, give it a weight of 0."
        )
    if config.episodes.options and not outline.class_name:
        raise RolloutError("episodes.options are for a class in episodes.environment or episodes.tools.")


def own_rewards(example: Example, config: TrainConfig) -> list[str]:
    if not config.reward_by_source:
        return config.reward
    if not (rewards := config.rewards_of(example.data_source)):
        raise RolloutError(
            f"It has no reward, as reward_by_source does not name its data_source, {example.data_source!r}. "
            "Add that, or set reward for all other rows."
        )
    return rewards


def require_answer(example: Example, rewards: list[str]) -> None:
    if example.answer is None and AGAINST_ANSWER.keys() & rewards:
        raise RolloutError(
            f"It has no answer. Fill one in, or name its column with data.answer_key. "
            f"Its keys are {list(example.row)}."
        )
    if "gsm8k" in rewards:
        gsm8k("", example.answer or "")


def without_overlong(problems: list[Problem], limit: PromptLimit) -> list[Problem]:
    if overlong := [problem for problem in problems if len(problem.prompt_ids) > limit.tokens]:
        first = overlong[0]
        limit.refuse_or_warn(first.example.origin, len(first.prompt_ids), len(overlong), len(problems))
    return [problem for problem in problems if len(problem.prompt_ids) <= limit.tokens]
