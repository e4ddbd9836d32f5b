"""Makes the models and rows, with no network.

Random weights never end a reply, earn a reward or call a tool, and a command cannot be given a replay. So
the scripted model has random layers of the real shape, between an embedding and a head that make it write
a fixed number of random words, one of its tokenizer's endings, and the EOS.
"""

import json
import platform
from dataclasses import replace
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from benchmarks.speed_map.bench import SIZES, Bench
from rollout.bench.transformers_timings import random_model
from rollout.bench.workloads import RECORDED, Workload, draw_workload
from rollout.config import CONFIG_FOLDER
from rollout.engine.sizing import choose_device, choose_dtype
from rollout.models.registry import read_config

SHAPE = "smollm2-1.7b"
SHAPES = {
    SHAPE: {},
    "qwen3-1.7b": {},
    "qwen3.5-4b": {},
    "gemma-3-4b": {},
    "qwen3-30b-a3b": {"num_hidden_layers": 4},  # so that it can be trained on one card
    "smollm3-3b": {},
}
TINY_SHAPE = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_experts": 16,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "sliding_window_pattern": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
ENDINGS = {
    "gsm8k": lambda number: f" {number}\n#### {number % 3}",
    "math": lambda number: rf" $\boxed{{\frac{{\sqrt{{{number}}}}}{{2}}}}$",
    "judge": lambda number: f" {number}\nScore: {number % 11}",
    "tools": lambda number: (
        f'<tool_call>{{"name": "calculator", "arguments": {{"expression": "{number} * 7"}}}}</tool_call>'
    ),
}
ENDING_COUNT = 256
FIRST_ENDING = len(SPECIALS) + 256  # after the bytes
FIRST_WORD = FIRST_ENDING + ENDING_COUNT
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\n' + message.content }}<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
STAGE_SIGNAL = 4096  # in the embedding, far above what the layers add
OFF_SCRIPT_LOGIT = -30


def prepare(bench: Bench) -> None:
    device = choose_device(bench.scale.device)
    is_gpu = device.type == "cuda"
    bench.note("device", torch.cuda.get_device_name(device) if is_gpu else f"{platform.machine()} CPU")
    for name, changes in SHAPES.items():
        shape = json.loads((CONFIG_FOLDER / "shapes" / name / "config.json").read_text()) | changes
        if bench.is_tiny:
            shape |= {key: value for key, value in TINY_SHAPE.items() if key in shape}
            shape["pad_token_id"] = EOS
        bench.model(name).mkdir(parents=True, exist_ok=True)
        (bench.model(name) / "config.json").write_text(json.dumps(shape))

    config, scripted = read_config(bench.model(SHAPE)), bench.model("weights")
    if not scripted.exists():
        unfinished = scripted.with_suffix(".partial")
        _scripted_model(config, bench.scale.turn_tokens, device).save_pretrained(unfinished)
        unfinished.rename(scripted)
    for name in ENDINGS:
        _tokenizer(config.vocab_size, name).save_pretrained(bench.model(name))
        for file in scripted.iterdir():
            if not (link := bench.model(name) / file.name).exists():
                link.hardlink_to(file)
    _tokenizer(config.vocab_size, "gsm8k").save_pretrained(bench.model(SHAPE))

    words = _words(config.vocab_size)
    for size in SIZES:
        with bench.rows_file(size).open("w") as file:
            for prompt in recorded(bench, size).prompts:
                question = "".join(words[token % len(words)] for token in prompt)
                row = {"messages": [{"role": "user", "content": question}], "answer": "1"}
                print(json.dumps(row), file=file)


def recorded(bench: Bench, size: str) -> Workload:
    whole = draw_workload(RECORDED, vocab_size_of(bench.model(SHAPE)))
    count, most = bench.scale.prompts[size], bench.scale.turn_tokens if bench.is_tiny else None
    samples = [[ids[:-1][:most] + ids[-1:] for ids in group] for group in whole.samples[:count]]
    lengths = [[*map(len, group)] for group in samples]
    return replace(whole, prompts=whole.prompts[:count], samples=samples, lengths=lengths)


def vocab_size_of(folder: Path) -> int:
    return read_config(folder).vocab_size


def _words(vocab_size: int) -> list[str]:
    spellings = chain.from_iterable(product(ascii_lowercase, repeat=length) for length in range(1, 5))
    return [" " + "".join(letters) for letters in islice(spellings, vocab_size - FIRST_WORD)]


def _tokenizer(vocab_size: int, ending: str) -> PreTrainedTokenizerFast:
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    endings, words = (
        [as_bytes.pre_tokenize_str(text)[0][0] for text in texts]
        for texts in (map(ENDINGS[ending], range(ENDING_COUNT)), _words(vocab_size))
    )
    tokens = [*SPECIALS, *sorted(as_bytes.alphabet()), *endings, *words]
    merges = [(word[:-1], word[-1]) for word in words]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=SPECIALS[0], eos_token=SPECIALS[EOS], chat_template=TEMPLATE
    )


@torch.no_grad()
def _scripted_model(config: Any, turn_tokens: int, device: torch.device) -> Any:
    """A token's stage is its place in a reply. Only the tokens of the next stage can follow it."""
    config.tie_word_embeddings = False
    torch.manual_seed(0)
    model = random_model(config, device, choose_dtype("auto", device.type))
    model.generation_config = GenerationConfig(eos_token_id=EOS, pad_token_id=0)

    stages = 1 + torch.arange(config.vocab_size, device=device) % (turn_tokens - 2)
    stages[:FIRST_ENDING] = 0  # a template's last token is one of these
    stages[FIRST_ENDING:FIRST_WORD] = turn_tokens - 1
    follows = stages - 1
    follows[EOS] = turn_tokens - 1
    places = torch.arange(turn_tokens, device=device)
    model.get_input_embeddings().weight[:, :turn_tokens] = (stages[:, None] == places) * STAGE_SIGNAL
    # The last norm scales the signal to the root of the hidden size.
    off_script = OFF_SCRIPT_LOGIT / config.hidden_size**0.5
    model.get_output_embeddings().weight[:, :turn_tokens] = (follows[:, None] != places) * off_script
    return model
