"""Times supervised training through `Policy` and through TRL's SFTTrainer, each in its own process.

Both take the same rows of mixed lengths at each step, pack them, compute in bf16 on a GPU, clip the gradient
and use fused AdamW. Ours has fp32 master weights, and its time includes sending the rows to the trainer.
TRL has Liger's kernels, its own fused head, and no gradient checkpointing. Its attention is PyTorch's flash
kernel for sequences of mixed lengths, which is what the flash-attn package would give it.
Run it in TRL's environment, with liger-kernel: `source scripts/environment.sh; use_trainer_environment trl`.
"""

import argparse
import gc
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

LEARNING_RATE = 1e-6
CHECKED = ("loss", "grad_norm")  # of the very first step, where both sides have the same weights
PAD, EOS = 0, 1
Row = tuple[list[int], int]
"""Its tokens, and how many of them are the prompt."""


@dataclass(frozen=True)
class Setup:
    model: Path
    device: str
    step_tokens: list[int]
    timed_steps: int
    longest_row: int
    trl_pack_tokens: int
    trl_weights: str

    def steps(self, tokens: int) -> list[list[Row]]:
        """The first warms up. The rows fill TRL's packs exactly, which is the best case for it."""
        rng = np.random.default_rng(tokens)
        vocab = json.loads((self.model / "config.json").read_text())["vocab_size"]

        def pack(room: int) -> list[Row]:
            rows = []
            while room:
                length = int(np.clip(rng.lognormal(np.log(self.longest_row / 8), 0.8), 8, self.longest_row))
                length = room if room <= self.longest_row and room - length < 8 else min(length, room - 8)
                prompt_length = max(1, int(length * rng.uniform(0.1, 0.5)))
                rows.append((rng.integers(EOS + 1, vocab, length).tolist(), prompt_length))
                room -= length
            return rows

        packs = tokens // self.trl_pack_tokens
        return [
            [row for _ in range(packs) for row in pack(self.trl_pack_tokens)]
            for _ in range(1 + self.timed_steps)
        ]


def result(tokens: int, seconds: list[float], first: dict[str, float]) -> dict[str, Any]:
    return {
        "tokens_per_second": round(tokens / statistics.median(seconds[1:])),
        "seconds": [round(each, 3) for each in seconds],
        **{f"first_{name}": value for name, value in first.items()},
    }


def time_ours(setup: Setup) -> dict[Any, Any]:
    from rollout import Policy, TokenSequence

    results: dict[Any, Any] = {"versions": {name: version(name) for name in ("torch", "transformers")}}
    settings = {
        "model.load_format": "dummy",
        "device": setup.device,
        "engine.max_model_len": setup.longest_row,
    }
    with Policy(str(setup.model), settings) as policy:
        for tokens in setup.step_tokens:
            seconds, metrics = [], []
            for rows in setup.steps(tokens):
                started = time.perf_counter()
                batch = [TokenSequence(ids, np.arange(len(ids)) >= prompt) for ids, prompt in rows]
                policy.forward_backward(batch, loss="cross_entropy")
                metrics.append(policy.optim_step(learning_rate=LEARNING_RATE))
                seconds.append(time.perf_counter() - started)
            results[tokens] = result(tokens, seconds, {name: metrics[0][f"train/{name}"] for name in CHECKED})
    return results


def packed_attention(
    module: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **packing: Any
) -> tuple[Any, None]:
    """For transformers. All three are [1, heads, tokens, size], and TRL's collator says where rows start."""
    from rollout.memory.torch_internals import causal_flash_attention

    starts, longest = packing["cu_seq_lens_q"], packing["max_length_q"]
    output, _ = causal_flash_attention(
        *(each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value)),
        query_starts=starts,
        key_starts=starts,
        longest_query=longest,
        longest_key=longest,
        scale=scaling,
    )
    return output[None], None


def time_trl(setup: Setup) -> dict[Any, Any]:
    import torch
    from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

    on_gpu = setup.device == "cuda"
    packages = ["torch", "transformers", "trl", *(["liger-kernel"] if on_gpu else [])]
    attention = "packed" if on_gpu else "sdpa"
    results: dict[Any, Any] = {"versions": {name: version(name) for name in packages}, "attention": attention}
    AttentionInterface.register("packed", packed_attention)
    for tokens in setup.step_tokens:
        gc.collect()  # the last trainer, with its optimizer
        torch.manual_seed(0)
        with torch.device(setup.device):
            config = AutoConfig.from_pretrained(setup.model)
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation=attention
            )
        results[tokens] = train_with_trl(setup, model.to(getattr(torch, setup.trl_weights)), tokens)
    if on_gpu:
        results["peak_allocated_gib"] = round(torch.cuda.max_memory_allocated() / 2**30, 1)
    return results


def train_with_trl(setup: Setup, model: Any, tokens: int) -> dict[str, Any]:
    import torch
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    on_gpu, marks = setup.device == "cuda", []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

        on_train_begin = on_step_end

    # Packed here, since TRL's own packing would mix the rows of different steps.
    packs: list[dict[str, list[int]]] = []
    for ids, prompt in (row for rows in setup.steps(tokens) for row in rows):
        if not packs or len(packs[-1]["input_ids"]) == setup.trl_pack_tokens:
            packs.append({"input_ids": [], "labels": [], "seq_lengths": []})
        packs[-1]["input_ids"] += ids
        packs[-1]["labels"] += [-100] * prompt + ids[prompt:]
        packs[-1]["seq_lengths"].append(len(ids))
    vocabulary = Tokenizer(models.WordLevel({"<pad>": PAD, "<eos>": EOS}, unk_token="<pad>"))
    with tempfile.TemporaryDirectory() as output_dir:
        config = SFTConfig(
            output_dir,
            max_steps=1 + setup.timed_steps,
            packing=True,
            padding_free=True,
            max_length=setup.trl_pack_tokens,
            dataset_kwargs={"skip_prepare_dataset": True},
            train_sampling_strategy="sequential",
            per_device_train_batch_size=1,
            gradient_accumulation_steps=tokens // setup.trl_pack_tokens,
            gradient_checkpointing=False,
            use_liger_kernel=on_gpu,
            optim="adamw_torch_fused",
            learning_rate=LEARNING_RATE,
            bf16=on_gpu,
            use_cpu=not on_gpu,
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
        )
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<eos>")
        trainer = SFTTrainer(
            model,
            config,
            train_dataset=Dataset.from_list(packs),
            processing_class=tokenizer,
            callbacks=[Clock()],
        )
        trainer.train()
    first = trainer.state.log_history[0]
    return result(tokens, np.diff(marks).tolist(), {name: first[name] for name in CHECKED})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", type=Path, default=Path(__file__).parent.parent / "configs/shapes/qwen3-1.7b"
    )
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--step-tokens", type=int, nargs="+", default=[16384, 131072])
    parser.add_argument("--timed-steps", type=int, default=3)
    parser.add_argument("--longest-row", type=int, default=4096)
    parser.add_argument("--trl-pack-tokens", type=int, default=8192, help="of one forward pass")
    parser.add_argument("--trl-weights", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--sides", nargs="+", default=["rollout", "trl"], choices=["rollout", "trl"])
    options = vars(parser.parse_args())
    sides, setup = options.pop("sides"), Setup(**options)
    if any(tokens % setup.trl_pack_tokens for tokens in setup.step_tokens):
        parser.error("each of --step-tokens must be a multiple of --trl-pack-tokens")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for side in sides:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            measured = process.submit({"rollout": time_ours, "trl": time_trl}[side], setup).result()
        print(json.dumps({side: measured}), flush=True)


if __name__ == "__main__":
    main()
