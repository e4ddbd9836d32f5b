"""A trainer's vision tower. A frozen one is whole on every rank, and a trained one is a part of the model."""

from pathlib import Path
from typing import Any

import torch

from rollout.config import PolicyConfig
from rollout.errors import RolloutError, list_some
from rollout.models.vision.processor import ImageProcessor
from rollout.models.vision.tower import Tower
from rollout.weights.files import initial_tower


def load_tower(
    config: PolicyConfig, text_config: Any, dtype: torch.dtype, device: torch.device, is_trained: bool
) -> Tower | None:
    """None where the engine would refuse images too."""
    if config.engine.images is False:
        return None
    try:
        tower = Tower(ImageProcessor(Path(config.model.path), config.model.image_options), text_config, dtype)
        stored = dict(initial_tower(config.model.path, config.model.load_format, tower.shapes))
        found = {name: tuple(tensor.shape) for name, tensor in stored.items()}
        if unfit := [name for name, shape in tower.shapes.items() if found.get(name) != shape]:
            raise RolloutError(f"The weights lack {list_some(unfit)}, or have another shape for it.")
    except RolloutError:
        if config.engine.images or is_trained:
            raise
        return None
    held_in = torch.float32 if is_trained else dtype
    tower.bind({name: stored[name].to(device, held_in, copy=True) for name in tower.shapes}, device)
    tower.module.requires_grad_(is_trained)
    return tower


def attach(tower: Tower, model: Any) -> None:
    """Its parameters are then sharded, stepped, sent and saved with the model's, under their usual names."""
    for name, part in tower.module.named_children():
        model.model.add_module(name, part)


def with_zero_gradients(hidden: torch.Tensor, tower: Tower) -> torch.Tensor:
    """Every rank must have a gradient for the same parameters, even in a pass without an image."""
    firsts = torch.stack([parameter.flatten()[0] for parameter in tower.module.parameters()])
    return hidden + (firsts * 0).sum().to(hidden.dtype)
