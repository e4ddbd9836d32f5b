"""Engines whose weights come from a trainer alone."""

import random
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.image_transforms import convert_to_rgb

from rollout import Engine, Prompt, RolloutError, Sample, SamplingParams
from rollout.engine.requests import derive_key
from rollout.images.stored import StoredImage
from rollout.models.vision.families import FAMILIES
from rollout.types import AnyPrompt
from rollout.weights.tensor_names import checkpoint_name
from rollout.workers.sync import CheckedSync
from trainer_adapters.shared.processes import failing_together, gather
from trainer_adapters.shared.support import refuse_unsupported


def save_description(
    config: Any, generation_config: Any, tokenizer: Any, processor: Any, folder: Path
) -> None:
    """From the trainer's own objects, which may differ from its files: added tokens, say, or another EOS."""
    config.save_pretrained(folder)
    if (family := FAMILIES.get(config.model_type)) and hasattr(processor, "image_processor"):
        # Of Qwen's only this part is read, and veRL adds things to the whole that cannot be saved.
        (processor.image_processor if family.sections else processor).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if generation_config is not None and generation_config.eos_token_id is not None:
        type(generation_config)(eos_token_id=generation_config.eos_token_id).save_pretrained(folder)


def start_engine(
    config: Any, generation_config: Any, tokenizer: Any, processor: Any, keywords: Mapping[str, Any]
) -> Engine:
    """It is awake, and holds random weights as version 0."""
    with tempfile.TemporaryDirectory() as folder:
        save_description(config, generation_config, tokenizer, processor, Path(folder))
        return Engine(folder, load_format="dummy", **keywords)


def with_images(prompts: Sequence[list[int]], images: Sequence[Any] | None) -> list[AnyPrompt]:
    """`images` has a list or None for each prompt. Each sample may have its own copy of its group's."""
    held: dict[StoredImage, StoredImage] = {}
    found: list[AnyPrompt] = []
    for prompt, own in zip(prompts, images or [None] * len(prompts), strict=True):
        stored = [held.setdefault(image, image) for image in map(_as_the_trainer_sees, own or ())]
        found.append(Prompt(prompt, stored) if stored else prompt)
    return found


def _as_the_trainer_sees(image: Any) -> StoredImage:
    """Its processor turns no photo upright, and releases of transformers differ on transparency."""
    refuse_unsupported({"images that are PIL images": isinstance(image, Image.Image)})
    is_plain = image.mode == "RGB" and not image.has_transparency_data
    return StoredImage.of(Image.fromarray(np.asarray(image if is_plain else convert_to_rgb(image))))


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
    """An engine in the trainer's process: updates in several calls, checked before each generation.

    `rank` is among all the trainer's processes. `group` is the engine's tensor-parallel group, if it has
    one, and all its members must generate at the same time. Trainers send only parameters, so the buffers
    that checkpoints hold are taken from their `model`.
    """

    def __init__(self, engine: Engine, rank: int, group: Any, model: Any) -> None:
        self._model, self._buffer_names = model, engine.layout.buffers
        self.engine = engine
        self.group = group
        self._rank_in_group = 0 if group is None else group.rank()
        self._rank = rank
        self._calls = 0
        self._sync = CheckedSync(engine, rank)
        self._is_updating = False

    def write(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        if not self._is_updating:
            self._sync.begin()
        self._is_updating = False  # if this call fails, the next starts afresh
        self._sync.write(pair for pair in named_tensors if not self._is_buffer(pair[0]))
        self._is_updating = True

    def commit(self) -> None:
        """Does nothing if nothing was written."""
        if self._is_updating:
            self._is_updating = False
            if self._buffer_names and self._sync.update.brings_base:
                buffers = self._model.named_buffers(remove_duplicate=False)
                self._sync.write(pair for pair in buffers if self._is_buffer(pair[0]))
            self._sync.commit()

    def generate(self, prompts: Sequence[AnyPrompt], params: Sequence[SamplingParams]) -> list[Sample]:
        """One sample for each of this process's own prompts, of which there may be none."""
        return self._generate_for_group(prompts, params)[self._rank_in_group]

    def generate_gathered(
        self, prompts: Sequence[AnyPrompt], params: Sequence[SamplingParams]
    ) -> list[Sample]:
        """For a trainer that has given the whole group's prompts to each member. The first's copy is run."""
        if self._rank_in_group > 0:
            prompts, params = [], []
        return self._generate_for_group(prompts, params)[0]

    def _is_buffer(self, name: str) -> bool:
        return checkpoint_name(name) in self._buffer_names

    def _generate_for_group(
        self, prompts: Sequence[AnyPrompt], params: Sequence[SamplingParams]
    ) -> list[list[Sample]]:
        """The samples of each member. All run all the prompts, with the seeds that their owners chose."""
        with failing_together(self.group):
            if self.engine.weight_version == 0:
                raise RolloutError("The engine cannot generate before the trainer has sent its weights.")
            self._sync.verify()
        shares = gather(list(zip(prompts, self._seeded(params), strict=True)), self.group)
        requests = list(chain.from_iterable(shares))
        groups = self.engine.generate(
            [prompt for prompt, _ in requests], [setting for _, setting in requests]
        )
        samples = (require_sound(group.samples[0]) for group in groups)
        return [list(islice(samples, len(share))) for share in shares]

    def _seeded(self, params: Sequence[SamplingParams]) -> list[SamplingParams]:
        """Seeds differ by process, even the user's own, because a prompt's samples may span processes."""
        # Trainers seed and checkpoint Python's generator, so runs repeat. The count keeps samples new
        # even if something seeds it again.
        self._calls += 1
        fresh_seed = derive_key(random.getrandbits(64), self._rank, self._calls)

        def seed_for(given: int | None) -> int:
            if given is None:
                return fresh_seed
            return given if self._rank == 0 else derive_key(given, self._rank)

        return [replace(setting, seed=seed_for(setting.seed)) for setting in params]
