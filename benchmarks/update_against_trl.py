"""Times the built-in trainer's update and that of TRL's GRPOTrainer on one batch, each in its own process.

Both have fp32 master weights and fused AdamW, and compute in bf16 on a GPU. TRL has its default gradient
checkpointing. Ours runs twice: recomputing every layer of the same micro-batches, and with its own choices.
Run it in TRL's environment: `source scripts/environment.sh; use_trainer_environment trl`.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback

from rollout import Sample, TokenSequence
from rollout.cli.settings import load_config
from rollout.config import CONFIG_FOLDER, TrainConfig

LEARNING_RATE = 1e-6
UPDATES = 3  # the first warms up; the last is reported
PAD, EOS = 0, 1


class ScoredGroup(NamedTuple):
    prompt_ids: list[int]
    samples: list[Sample]
    rewards: list[float]


@dataclass(frozen=True)
class Setup:
    model: Path
    device: str
    prompts: int
    samples: int
    prompt_tokens: int
    response_tokens: int
    micro_batch_samples: int

    def groups(self) -> list[ScoredGroup]:
        rng, vocab = random.Random(0), AutoConfig.from_pretrained(self.model).vocab_size

        def tokens(count: int) -> list[int]:
            return [rng.randrange(EOS + 1, vocab) for _ in range(count)]

        def sample() -> Sample:
            length = self.response_tokens
            return Sample(tokens(length), [-math.log(vocab)] * length, [0] * length, "", "length")

        rewards = [float(index % 2) for index in range(self.samples)]
        return [
            ScoredGroup(tokens(self.prompt_tokens), [sample() for _ in rewards], rewards)
            for _ in range(self.prompts)
        ]

    def random_model(self) -> Any:
        torch.manual_seed(0)
        with torch.device(self.device):
            config = AutoConfig.from_pretrained(self.model)
            return AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def result(self, seconds: float, grad_norm: float) -> dict[str, float]:
        tokens = self.prompts * self.samples * self.response_tokens
        result = {"seconds": seconds, "tokens_per_second": tokens / seconds, "first_grad_norm": grad_norm}
        if self.device == "cuda":
            result["peak_allocated_gib"] = torch.cuda.max_memory_allocated() / 2**30
        return result


def time_ours(setup: Setup, like_trl: bool) -> dict[str, float]:
    from rollout.engine.sizing import choose_device
    from rollout.policy.in_process import InProcess
    from rollout.policy.learner import Learner

    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend = "nccl" if setup.device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    settings = {
        "model.path": setup.model,
        "model.load_format": "dummy",  # the weights of `random_model`, as the seed is the same
        "trainer.learning_rate": LEARNING_RATE,
    }
    if like_trl:
        tokens = setup.micro_batch_samples * (setup.prompt_tokens + setup.response_tokens)
        settings |= {"trainer.gradient_checkpointing": True, "trainer.micro_batch_tokens": tokens}
    config = load_config("train", TrainConfig, [f"{key}={value}" for key, value in settings.items()])
    ranks, norms = InProcess(config, choose_device(setup.device)), []
    learner = Learner(config, ranks)
    sequences = [
        TokenSequence.from_sample(
            group.prompt_ids,
            sample,
            advantages=(reward - fmean(group.rewards)) / stdev(group.rewards),
            logprobs=None,  # no engine drew this batch
        )
        for group in setup.groups()
        for sample, reward in zip(group.samples, group.rewards, strict=True)
    ]
    for _ in range(UPDATES):
        ranks.rank.settle(learner.version)  # as around a generation; `rollout bench` times these
        ranks.rank.offload()
        ranks.rank.reload()
        started = setup.now()
        learner.forward_backward(sequences)
        norms.append(learner.optim_step()["train/grad_norm"])
        seconds = setup.now() - started
    dist.destroy_process_group()
    return setup.result(seconds, norms[0])


def time_trl(setup: Setup) -> dict[str, float]:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    rows = [
        (group, *pair) for group in setup.groups() for pair in zip(group.samples, group.rewards, strict=True)
    ]
    marks: list[float] = []

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            batch = super()._generate_and_score_completions(inputs)
            marks.append(setup.now())
            return batch

    class StepEnd(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks.append(setup.now())

    def given_batch(*_: Any) -> dict[str, Any]:
        return {
            "prompt_ids": [group.prompt_ids for group, _, _ in rows],
            "completion_ids": [sample.token_ids for _, sample, _ in rows],
            "logprobs": [sample.logprobs for _, sample, _ in rows],
        }

    def given_rewards(**_: Any) -> list[float]:
        return [reward for _, _, reward in rows]

    vocabulary = Tokenizer(models.WordLevel({"<pad>": PAD, "<eos>": EOS}, unk_token="<pad>"))
    with tempfile.TemporaryDirectory() as output_dir:
        config = GRPOConfig(
            output_dir,
            max_steps=UPDATES,
            num_generations=setup.samples,
            max_completion_length=setup.response_tokens,
            per_device_train_batch_size=setup.micro_batch_samples,
            gradient_accumulation_steps=len(rows) // setup.micro_batch_samples,
            learning_rate=LEARNING_RATE,
            bf16=setup.device == "cuda",
            use_cpu=setup.device == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = Timed(
            setup.random_model(),
            given_rewards,
            config,
            Dataset.from_list([{"prompt": ""}] * setup.prompts),
            processing_class=PreTrainedTokenizerFast(
                tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<eos>"
            ),
            callbacks=[StepEnd()],
            rollout_func=given_batch,
        )
        trainer.train()
    return setup.result(marks[-1] - marks[-2], trainer.state.log_history[0]["grad_norm"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=CONFIG_FOLDER / "shapes/qwen3-1.7b")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    sizes = {
        "prompts": 2,
        "samples": 8,
        "prompt-tokens": 256,
        "response-tokens": 4096,
        "micro-batch-samples": 4,
    }
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    setup, results = Setup(**vars(parser.parse_args())), {}
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    measures = {
        "rollout": partial(time_ours, like_trl=False),
        "rollout, recomputing": partial(time_ours, like_trl=True),
        "trl": time_trl,
    }
    for name, measure in measures.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measure, setup).result()
    print(json.dumps(results))


if __name__ == "__main__":
    main()
