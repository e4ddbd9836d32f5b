"""The path from a row to the tokens and targets of supervised training."""

from collections.abc import Iterator, Sequence

import numpy as np

from rollout.chat.targets import Span, Tokens, require_unicode, tokenize_spans
from rollout.config import RowsConfig
from rollout.data.examples import Example
from rollout.data.prompts import Problem, PromptEncoder, report_overlong
from rollout.engine.text import MOST_CHARACTERS_PER_TOKEN
from rollout.errors import prefixed_errors

ROWS_PER_BATCH = 1024


def supervised_problems(
    examples: Sequence[Example],
    dataset: str | None,
    encoder: PromptEncoder,
    data: RowsConfig,
    context: int,
    is_sampled: bool,
) -> list[Problem]:
    """A row is never truncated: it would teach the model to stop early, or not at all."""
    problems, overlong = [], []
    for example, tokens in zip(examples, _tokenized(examples, encoder, context), strict=True):
        if tokens is None or len(tokens.token_ids) > context:
            size = f"{len(tokens.token_ids)} tokens" if tokens else "this size"
            cause = f"a row of {size} is past the context length of {context}"
            overlong.append((example.origin, cause, "Raise engine.max_model_len if the model allows"))
            continue
        prompt_ids = tokens.token_ids[: np.flatnonzero(~tokens.loss_mask)[-1] + 1]
        if (most := data.max_prompt_tokens) and len(prompt_ids) > most:
            cause = f"a prompt of {len(prompt_ids)} tokens is past data.max_prompt_tokens={most}"
            overlong.append((example.origin, cause, "Raise that"))
            continue
        problems.append(
            Problem(encoder.encode(example) if is_sampled else prompt_ids, example, dataset, tokens)
        )
    if overlong:
        origin, cause, remedy = overlong[0]
        report_overlong(data, "rows", f"{origin}: {cause}", remedy, len(overlong), len(examples))
    return problems


def same_chats(train: Sequence[Problem], val: Sequence[Problem]) -> list[Problem]:
    """Training rows that are a held-out chat with more turns or fewer, as when each turn has a row."""
    held_out = [_starts(problem) for problem in val if problem.tokens]
    wholes, parts = {starts[-1] for starts in held_out}, {start for starts in held_out for start in starts}
    rows = ((problem, _starts(problem)) for problem in train if problem.tokens)
    return [problem for problem, starts in rows if starts[-1] in parts or not wholes.isdisjoint(starts)]


def _starts(problem: Problem) -> list[int]:
    """A hash of the chat up to the end of each turn that is a target."""
    tokens, images = problem.tokens, problem.example.images
    assert tokens is not None
    ends = np.flatnonzero(tokens.loss_mask & ~np.append(tokens.loss_mask[1:], False)) + 1
    return [hash((tokens.token_ids[:end].tobytes(), images)) for end in ends]


def _tokenized(examples: Sequence[Example], encoder: PromptEncoder, context: int) -> Iterator[Tokens | None]:
    """None for a row that is so long that tokenizing it could take minutes."""
    for start in range(0, len(examples), ROWS_PER_BATCH):
        chats = [_spans(example, encoder) for example in examples[start : start + ROWS_PER_BATCH]]
        fits = [
            sum(len(span.text) for span in spans) <= context * MOST_CHARACTERS_PER_TOKEN for spans in chats
        ]
        fitting = [spans for spans, fit in zip(chats, fits, strict=True) if fit]
        tokenized = iter(tokenize_spans(encoder.chat.codec.tokenizer, fitting) if fitting else [])
        yield from (next(tokenized) if fit else None for fit in fits)


def _spans(example: Example, encoder: PromptEncoder) -> list[Span]:
    with prefixed_errors(f"{example.origin}: "):
        return require_unicode(encoder.spans(example))
