"""`rollout data`: prints a dataset's rows as training reads them, or as the model gets them."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from rollout.chat.replies import Schemas
from rollout.chat.templates import ChatFormat
from rollout.config import TrainConfig
from rollout.data.examples import Example, RowReader
from rollout.data.prompts import prompt_encoder
from rollout.data.splits import read_source, row_reader
from rollout.engine.text import TextCodec
from rollout.episodes.sources import find_episode_code, start_host, tool_schemas
from rollout.errors import RolloutError
from rollout.models.registry import read_config
from rollout.weights.files import find_model


def data(source: str, prompt_key: str | None, answer_key: str | None) -> None:
    _print_rows(source, RowReader(prompt_key, answer_key), _as_read)


def show_rows(source: str, config: TrainConfig, with_model: bool) -> None:
    config = replace(config, data=replace(config.data, train=source))
    tools: Schemas = []
    has_reset = False
    if codes := find_episode_code(config):
        with closing(start_host(config, codes)) as host:
            tools, has_reset = tool_schemas(config, host), "reset" in host.outline.hooks
    reader = row_reader(config.data, has_reset=has_reset)
    _print_rows(source, reader, _as_the_model_gets(config, tools) if with_model else _as_read)


def _print_rows(source: str, reader: RowReader, describe: Callable[[Example], dict[str, Any]]) -> None:
    encoder = json.JSONEncoder(default=str)  # it escapes control characters, so a row stays text
    try:
        for example in read_source(source, reader):
            print(encoder.encode(describe(example)))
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


def _as_the_model_gets(config: TrainConfig, tools: Schemas) -> Callable[[Example], dict[str, Any]]:
    folder = find_model(config.model.path, weights=False)
    text = TextCodec(folder, read_config(folder))
    chat = ChatFormat(text, config.data.chat_template_options)
    encoder = prompt_encoder(config, text, chat, tools)

    def describe(example: Example) -> dict[str, Any]:
        try:
            ids = encoder.encode(example).tolist()
        except RolloutError as error:
            raise RolloutError(f"{example.origin}: {error}") from None
        return _as_read(example) | {"text": text.tokenizer.decode(ids), "tokens": len(ids)}

    return describe
