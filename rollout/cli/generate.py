"""`rollout generate`: samples from a model, without Ray."""

import json
from dataclasses import asdict

from rollout.config import GenerateConfig
from rollout.engine.engine import Engine
from rollout.engine.requests import require_room
from rollout.engine.text import TextCodec
from rollout.errors import RolloutError
from rollout.models.registry import read_config
from rollout.tracking.terminal import printable
from rollout.weights.files import find_model


def generate(config: GenerateConfig, prompts: list[str], *, raw: bool, as_json: bool) -> None:
    if not prompts:
        raise RolloutError('Give a prompt, as in: rollout generate "What is AI?"')
    folder = find_model(config.model.path, weights=False)
    model_config = read_config(folder)
    text = TextCodec(folder, model_config)
    as_chat = not raw and text.tokenizer is not None and text.tokenizer.chat_template
    ids = [text.encode([{"role": "user", "content": each}] if as_chat else each).tolist() for each in prompts]
    params = config.sampling.params(seed=config.seed)
    longest = max(map(len, ids))
    context = config.engine.max_model_len or min(
        longest + params.max_tokens, model_config.max_position_embeddings
    )
    require_room(longest, context)

    with Engine(config.model.path, **config.engine_keywords(max_model_len=context)) as engine:
        groups = engine.generate(ids, params)
    for prompt, group in zip(prompts, groups, strict=True):
        if as_json:
            print(json.dumps({"prompt": prompt, **asdict(group)}))
            continue
        for number, sample in enumerate(group.samples, start=1):
            print(printable(f"> {prompt}  [sample {number}, {sample.finish_reason}]\n{sample.text}\n"))
