"""Images at Qwen3.5-4B's shape, with random weights: generation, a whole step, and the host's memory.

python -m benchmarks.images generation   # 64 images of 992 tokens, with 8 samples of 256 tokens each
python -m benchmarks.images step         # the same through Policy, with an update
python -m benchmarks.images memory       # data sets of 1,000 and 10,000 images; it needs no GPU

--tiny only tries the benchmark, on a CPU. --folder keeps the model's description, as for another engine.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast, Qwen2VLImageProcessorPil

from benchmarks.lora_memory import Meter
from rollout import Engine, Policy, Prompt, SamplingParams, TokenSequence
from rollout.config import CONFIG_FOLDER

TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
TINY_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
TINY_TEXT = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
SPECIALS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text or 'MARKER' }}{% endfor %}{% endif %}{% endfor %}"
).replace("MARKER", MARKER)
QUESTION = " ".join(map(str, range(10, 40)))
LOADING = """
import re, sys, time
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare

started = time.perf_counter()
prepare(load_config("train", TrainConfig, sys.argv[1:]))
peak = int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) / 2**10
print(f"read in {time.perf_counter() - started:.0f} s, with a peak of {peak:.0f} MiB")
"""


def describe_model(folder: Path, is_tiny: bool) -> None:
    text = json.loads((CONFIG_FOLDER / "shapes/qwen3.5-4b/config.json").read_text())
    text |= {"eos_token_id": len(SPECIALS)} | (TINY_TEXT if is_tiny else {})
    AutoConfig.for_model(
        "qwen3_5",
        architectures=["Qwen3_5ForConditionalGeneration"],
        text_config=text,
        vision_config=(TINY_TOWER if is_tiny else TOWER) | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=True,
        **{name: token for token, name in enumerate(SPECIALS)},
    ).save_pretrained(folder)
    words = [*SPECIALS.values(), "<|im_end|>", *map(str, range(text["vocab_size"] - len(SPECIALS) - 1))]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(words[: len(SPECIALS) + 1])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    bounds = {"shortest_edge": 2**12, "longest_edge": 2**24}
    Qwen2VLImageProcessorPil(patch_size=16, size=bounds).save_pretrained(folder)


def noise(seed: int, size: tuple[int, int]) -> Image.Image:
    coarse = np.random.default_rng(seed).integers(0, 256, (96, 96, 3), np.uint8)
    return Image.fromarray(coarse).resize(size)


def batch_of(number: int, is_tiny: bool) -> tuple[list[Image.Image], SamplingParams]:
    """Each has other images, so that no cache helps."""
    count, size, tokens = (4, (128, 96), 8) if is_tiny else (64, (1024, 992), 256)
    images = [noise(number * count + place, size) for place in range(count)]
    return images, SamplingParams(n=8, max_tokens=tokens, ignore_eos=True)


def generate(generator: Engine | Policy, images: list[Image.Image], params: SamplingParams) -> list[Any]:
    return generator.generate([Prompt(MARKER + QUESTION, [image]) for image in images], params)


def generation(folder: Path, is_tiny: bool) -> None:
    with Engine(folder, load_format="dummy", max_model_len=1536) as engine:
        for number in range(3):
            batch, started = batch_of(number, is_tiny), time.perf_counter()
            generate(engine, *batch)
            print(f"batch {number}: {time.perf_counter() - started:.2f} s")


def step(folder: Path, is_tiny: bool) -> None:
    meter = Meter()
    with Policy(folder, {"model.load_format": "dummy", "engine.max_model_len": 1536}) as policy:
        for number in range(3):
            batch, started = batch_of(number, is_tiny), time.perf_counter()
            groups = generate(policy, *batch)
            drawn = time.perf_counter()
            sequences = [
                TokenSequence.from_sample(group.prompt_ids, sample, advantages=place - 3.5)
                for group in groups
                for place, sample in enumerate(group.samples)
            ]
            policy.forward_backward(sequences, "clipped")
            gap = policy.optim_step(1e-6)["mismatch/logprob_abs_mean"]
            times = f"generation {drawn - started:.2f} s, update {time.perf_counter() - drawn:.2f} s"
            print(f"step {number}: {times}, log-prob gap {gap:.1e}")
    print(f"peak of GPU memory: {max(meter.peaks.values()) / 2**30:.2f} GiB")


def memory(folder: Path, is_tiny: bool) -> None:
    """Of the process that reads the rows, which alone holds a data set."""
    for count in (20, 200) if is_tiny else (1000, 10_000):
        with tempfile.TemporaryDirectory() as data:
            for path in _write_rows(Path(data), count):
                print(f"{count} images, {path.name}:", end=" ", flush=True)
                settings = [
                    f"model.path={folder}",
                    "model.load_format=dummy",
                    f"data.train={path}",
                    "device=cpu",
                ]
                subprocess.run([sys.executable, "-c", LOADING, *settings], check=True)


def _write_rows(folder: Path, count: int) -> list[Path]:
    """JPEGs of 640 x 480, once as files and once as the bytes of one row group."""
    rows, contents = [{"prompt": "<image>" + QUESTION, "answer": "1"}] * count, []
    for seed in range(count):
        noise(seed, (640, 480)).save(content := io.BytesIO(), "JPEG")
        (folder / f"{seed}.jpg").write_bytes(content.getvalue())
        contents.append(content.getvalue())
    print(f"{count} images take {sum(map(len, contents)) / 2**20:.0f} MiB")
    lines = (json.dumps(row | {"images": [f"{seed}.jpg"]}) + "\n" for seed, row in enumerate(rows))
    (folder / "paths.jsonl").write_text("".join(lines))
    table = [row | {"images": [{"bytes": content}]} for row, content in zip(rows, contents, strict=True)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), folder / "bytes.parquet")
    return [folder / "paths.jsonl", folder / "bytes.parquet"]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (generation, step, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        describe_model(model := options.folder or Path(temporary), options.tiny)
        parts[options.part](model, options.tiny)
