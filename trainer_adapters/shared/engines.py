"""Engines whose weights come from a trainer alone."""

import random
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rollout import Engine, RolloutError, Sample, SamplingParams
from rollout.engine.requests import derive_key
from rollout.sync import CheckedSync


def save_description(config: Any, generation_config: Any, tokenizer: Any, folder: Path) -> None:
    """From the trainer's own objects, which may differ from its files: added tokens, say, or another EOS."""
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if generation_config is not None and generation_config.eos_token_id is not None:
        type(generation_config)(eos_token_id=generation_config.eos_token_id).save_pretrained(folder)


def start_engine(config: Any, generation_config: Any, tokenizer: Any, keywords: Mapping[str, Any]) -> Engine:
    """It is awake, and refuses to generate until its first update."""
    with tempfile.TemporaryDirectory() as folder:
        save_description(config, generation_config, tokenizer, Path(folder))
        engine = Engine(folder, load_format="dummy", **keywords)
    engine.sleep(2)
    engine.wake_up()
    return engine


def compute_dtype(model: Any, accelerator: Any) -> torch.dtype:
    """What the trainer's forward pass runs in, which under autocast is not what its weights are kept in."""
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision, model.dtype)


def require_sound(sample: Sample) -> Sample:
    """These trainers have no way to leave one sample out."""
    if sample.finish_reason == "error":
        raise RolloutError(
            "A sample met logits that are not finite, so the weights have diverged or overflowed. "
            "Lower the learning rate, or use bfloat16 in place of float16."
        )
    return sample


class InProcessEngine:
    """An engine in the trainer's process: updates in several calls, checked before each generation."""

    def __init__(self, engine: Engine, rank: int) -> None:
        self.engine = engine
        self._rank = rank
        self._calls = 0
        self._sync = CheckedSync(engine, rank)
        self._is_updating = False

    def write(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        if not self._is_updating:
            self._sync.begin()
        self._is_updating = False  # if this call fails, the next starts afresh
        self._sync.write(named_tensors)
        self._is_updating = True

    def commit(self) -> None:
        """Does nothing if nothing was written."""
        if self._is_updating:
            self._is_updating = False
            self._sync.commit()

    def generate(self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]) -> list[Sample]:
        """One sample for each prompt."""
        self._sync.verify()
        # Trainers seed and checkpoint Python's generator, so runs repeat. The count keeps samples new
        # even if something seeds it again.
        self._calls += 1
        seed = derive_key(random.getrandbits(64), self._rank, self._calls)
        seeded = [each if each.seed is not None else replace(each, seed=seed) for each in params]
        return [require_sound(group.samples[0]) for group in self.engine.generate(prompts, seeded)]
