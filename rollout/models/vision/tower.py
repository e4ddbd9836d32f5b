"""transformers' own vision tower with its projector, as the engine and the trainer both run it."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from rollout.errors import RolloutError
from rollout.images.layout import ImageRow
from rollout.images.stored import StoredImage
from rollout.models.general import transformers_internals as internals
from rollout.models.interface import ImageInputs
from rollout.models.rotary import rotation_of
from rollout.models.vision.names import tower_name
from rollout.models.vision.processor import ImageProcessor
from rollout.ops.backend import upload

WORKING_BYTES = 2**30  # an allowance for one image's activations
PIXEL_THREADS = 8  # Pillow and NumPy release the GIL


class Tower:
    def __init__(self, processor: ImageProcessor, text_config: Any, dtype: torch.dtype) -> None:
        """Its weights are on the meta device, until `bind`."""
        self.processor, self.dtype = processor, dtype
        config, family = processor.config, processor.family
        self.module = internals.empty_tower(config, self.dtype, family.text_module)
        self.module.forward = self.module.get_image_features  # as it has no text model
        self._names = {tower_name(name) or name: name for name, _ in self.module.named_parameters()}
        self.shapes = {
            held: tuple(self.module.get_parameter(name).shape) for held, name in self._names.items()
        }
        self.features: dict[StoredImage, torch.Tensor] = {}
        """Of the last row's images, one of which the next row may go on with."""
        if family.sections is not None:
            self._rotation = rotation_of(text_config)
            self._axes = family.axes(config.text_config, len(self._rotation.frequencies))

    def bind(self, tensors: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self._device = device
        for held, name in self._names.items():
            internals.set_tensor(self.module, name, tensors[held])
        for name, buffer in self.module.named_buffers(remove_duplicate=False):
            internals.set_tensor(self.module, name, buffer.to(device))

    def inputs(self, row: ImageRow) -> ImageInputs:
        """Each distinct image is encoded once, and alone, so that its features depend on no other."""
        is_trained = next(self.module.parameters()).requires_grad
        features = {image: self.features[image] for image in row.counts if image in self.features}
        new = [image for image in row.counts if image not in features]
        with ThreadPoolExecutor(PIXEL_THREADS) as pool:
            for image, pixels in zip(new, pool.map(self.processor.pixels, new), strict=True):
                if is_trained and torch.is_grad_enabled():  # only one image's activations are ever held
                    features[image] = checkpoint(self._encode, pixels, use_reentrant=False)
                else:
                    features[image] = self._encode(pixels)
                if len(features[image]) != row.counts[image]:
                    raise RolloutError(
                        f"The vision tower gave {len(features[image])} tokens for {image}, and the processor "
                        f"{row.counts[image]}. Their settings must agree: check image_options."
                    )
        self.features = {} if is_trained else features
        own = table = None
        if features:
            own = torch.cat([features[image] for image in row.counts])[upload(row.sources, self._device)]
        if row.positions is not None:
            table = self._rotation.table_at(upload(row.positions[self._axes].T.copy(), self._device))
        return ImageInputs(upload(row.places, self._device), own, table)

    def _encode(self, pixels: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """[tokens, the embedding and then what is added after each of the first layers, hidden size]."""
        inputs = {name: tensor.to(self._device) for name, tensor in pixels.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self.dtype)
        # Under autocast, a trainer's fp32 masters would give some towers other positions than the engine's.
        weights = self.module.named_parameters()
        rounded = {name: weight.to(self.dtype) for name, weight in weights if weight.dtype != self.dtype}
        output = functional_call(self.module, rounded, kwargs=inputs | {"return_dict": True})
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([_rows(level) for level in levels], dim=1).to(self.dtype)


def _rows(features: Any) -> torch.Tensor:
    """Models give one tensor, or one for each image."""
    parts = [features] if isinstance(features, torch.Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])
