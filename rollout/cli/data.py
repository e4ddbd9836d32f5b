"""`rollout data`: prints a dataset's rows as training reads them, or as the model gets them."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from rollout.chat.conversations import as_chat
from rollout.chat.replies import Schemas
from rollout.chat.targets import require_unicode, tokenize_spans
from rollout.chat.templates import ChatFormat
from rollout.config import TrainConfig
from rollout.data.examples import Example, RowReader
from rollout.data.prompts import PromptEncoder, prompt_encoder
from rollout.data.splits import read_source, row_reader
from rollout.episodes.sources import find_episode_code, start_host, tool_schemas
from rollout.errors import RolloutError


def show_rows(source: str, config: TrainConfig, with_model: bool) -> None:
    config = replace(config, data=replace(config.data, train=source))
    tools: Schemas = []
    has_reset = bool(config.episodes.agent)
    if (codes := find_episode_code(config)) and not config.episodes.agent:
        with closing(start_host(config, codes)) as host:
            tools, has_reset = tool_schemas(config, host), "reset" in host.outline.hooks
    reader = replace(
        row_reader(config.data, has_reset=has_reset), reads_references=config.algorithm.is_supervised
    )
    as_read, as_tokens = (
        (_as_a_chat, _as_trained) if reader.reads_references else (_as_read, _as_the_model_gets)
    )
    _print_rows(source, reader, partial(as_tokens, _encoder(config, tools)) if with_model else as_read)


def _print_rows(source: str, reader: RowReader, describe: Callable[[Example], dict[str, Any]]) -> None:
    encoder = json.JSONEncoder(default=str)  # it escapes control characters, so a row stays text
    try:
        for example in read_source(source, reader):
            try:
                print(encoder.encode(describe(example)))
            except RolloutError as error:
                raise RolloutError(f"{example.origin}: {error}") from None
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _as_read(example: Example) -> dict[str, Any]:
    context = example.context
    shown: dict[str, Any] = {"prompt": example.messages if context.system else example.prompt}
    if context.tools:
        shown["tools"] = context.tools
    if context.template_options:
        shown["chat_template_kwargs"] = context.template_options
    return shown | {"answer": example.answer}


def _as_a_chat(example: Example) -> dict[str, Any]:
    return _as_read(example) | {"messages": as_chat(example.with_reference, example.context.system)}


def _as_the_model_gets(encoder: PromptEncoder, example: Example) -> dict[str, Any]:
    ids = encoder.encode(example).tolist()
    return _as_read(example) | {"text": encoder.chat.codec.tokenizer.decode(ids), "tokens": len(ids)}


def _as_trained(encoder: PromptEncoder, example: Example) -> dict[str, Any]:
    spans = require_unicode(encoder.spans(example))
    [tokens] = tokenize_spans(encoder.chat.codec.tokenizer, [spans])
    return _as_a_chat(example) | {
        "text": "".join(span.text for span in spans),
        "tokens": len(tokens.token_ids),
        "targets": [span.text for span in spans if span.is_target],
        "target_tokens": int(tokens.loss_mask.sum()),
    }


def _encoder(config: TrainConfig, tools: Schemas) -> PromptEncoder:
    config = config.with_base_and_adapter()
    text = config.text_codec()
    return prompt_encoder(config, text, ChatFormat(text, config.data.chat_template_options), tools)
