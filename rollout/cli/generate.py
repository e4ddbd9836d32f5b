"""`rollout generate`: samples from a model."""

import json
import logging
import os
from dataclasses import asdict
from pathlib import Path

from rollout.cli.generate_file import generate_file
from rollout.config import GenerateConfig, PromptFileConfig
from rollout.controller.pinned_models import PinnedModels
from rollout.data.formats import file_format
from rollout.engine.requests import require_room
from rollout.errors import RolloutError
from rollout.models.registry import read_config
from rollout.models.rotary import longest_context
from rollout.tracking.terminal import printable
from rollout.weights.files import find_model
from rollout.workers.standalone import open_engine

logger = logging.getLogger(__name__)
FOR_A_TRAINER = ("experts", "temperature", "filters", "images", "constrained_at")
FILE_EXAMPLE = "rollout generate data.path=prompts.jsonl output=samples.jsonl"


def generate(config: GenerateConfig, prompts: list[str], *, raw: bool, as_json: bool) -> None:
    if config.data.path is not None:
        if prompts:
            raise RolloutError(f"Give prompts or data.path, not both. {prompts[0]!r} was read as a prompt.")
        return generate_file(config, config.data.path, raw=raw, with_ids=as_json)
    if config.output is not None or config.data != PromptFileConfig():
        raise RolloutError(f"output and the data keys are for a data file, as in: {FILE_EXAMPLE}")
    if not prompts:
        raise RolloutError(f'Give a prompt, as in: rollout generate "What is AI?", or a file: {FILE_EXAMPLE}')
    for prompt in prompts:
        if file_format(Path(prompt)) and os.path.isfile(prompt):
            logger.warning("%s is taken as a prompt. To read its rows, write: %s", prompt, FILE_EXAMPLE)
    _print_samples(PinnedModels().pin(config), prompts, raw, as_json)


def _print_samples(config: GenerateConfig, prompts: list[str], raw: bool, as_json: bool) -> None:
    model_config, text = read_config(find_model(config.model.path, weights=False)), config.text_codec()
    as_chat = not raw and text.tokenizer is not None and text.tokenizer.chat_template
    given = [[{"role": "user", "content": prompt}] if as_chat else prompt for prompt in prompts]
    ids = [text.encode(prompt).tolist() for prompt in given]
    params = config.sampling.params(seed=config.seed)
    longest = max(map(len, ids))
    context = config.engine.max_model_len or min(longest + params.max_tokens, longest_context(model_config))
    require_room(longest, context)

    with open_engine(config, max_model_len=context) as engine:
        groups = engine.generate(ids, params)
    for prompt, group in zip(prompts, groups, strict=True):
        if as_json:
            fields = asdict(group)
            for sample_fields in fields["samples"]:
                for name in FOR_A_TRAINER:
                    del sample_fields[name]
            print(json.dumps({"prompt": prompt, **fields}))
            continue
        for number, sample in enumerate(group.samples, start=1):
            print(printable(f"> {prompt}  [sample {number}, {sample.finish_reason}]\n{sample.text}\n"))
