"""An image's tokens and pixel values, by transformers' own processors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rollout.errors import RolloutError, list_some
from rollout.images.layout import ImageLayout
from rollout.images.stored import StoredImage
from rollout.models.general import transformers_internals as internals
from rollout.models.registry import read_whole_config
from rollout.models.vision.families import FAMILIES

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
TOWER_INPUTS = ("pixel_values", "image_grid_thw", "pixel_attention_mask")
PIXEL_BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
MOST_REMEMBERED = 4096


class Expansion(NamedTuple):
    """What takes the place of an image's marker."""

    token_ids: np.ndarray
    grid: tuple[int, int] | None = None


class ImageProcessor:
    def __init__(self, folder: Path, options: Mapping[str, Any] | None = None) -> None:
        """It refuses a model that takes no images. `options` replace settings of its processor."""
        self.config = config = read_whole_config(folder)
        if config.model_type not in FAMILIES:
            raise RolloutError(
                f"A model of the type {config.model_type!r} cannot be given images. "
                f"These can: {', '.join(FAMILIES)}."
            )
        if not any((folder / name).is_file() for name in PROCESSOR_FILES):
            raise RolloutError(f"The model cannot be given images, as it has no {PROCESSOR_FILES[0]}.")
        self.family = FAMILIES[config.model_type]
        self.token_id: int = config.image_token_id
        self.marker_id: int = getattr(config, self.family.marker_setting)
        if self.token_id not in range(config.text_config.vocab_size):
            raise RolloutError(f"The model's image_token_id, {self.token_id}, is outside its vocabulary.")
        self._processor = _load(folder, has_grid=self.family.sections is not None)
        self._for_pixels = getattr(self._processor, "image_processor", self._processor)
        self._set(options or {})
        self._expansions: dict[Any, Expansion] = {}

    def pixels(self, image: StoredImage) -> dict[str, torch.Tensor]:
        """The tower's inputs."""
        inputs = self._for_pixels([image.open()], return_tensors="pt")
        if (grid := self.expansion(image).grid) is not None:
            found = tuple((inputs["image_grid_thw"][0, 1:] // self._for_pixels.merge_size).tolist())
            if found != grid:
                raise RolloutError(f"The model's processor made {image} a grid of {found}, and not {grid}.")
        return {name: inputs[name] for name in TOWER_INPUTS if name in inputs}

    def expansion(self, image: StoredImage) -> Expansion:
        """From its size alone, so that a data set's pixels need not be processed before a run."""
        try:
            if self.family.sections is not None:
                rows, columns = internals.grid_of(self._for_pixels, *image.size)
                return Expansion(np.full(rows * columns, self.token_id, np.int32), (rows, columns))
            tiling = self._tiling(*image.size)
            if (known := self._expansions.get(tiling)) is None:
                known = self._expand(image)
                if len(self._expansions) < MOST_REMEMBERED:
                    self._expansions[tiling] = known
            return known
        except ValueError as error:
            raise RolloutError(f"The model's processor refuses {image}: {error}.") from None

    def with_placeholders(self, token_ids: np.ndarray, images: Sequence[StoredImage]) -> np.ndarray:
        """Ids with one marker for each image are expanded, and any others stay as they are."""
        expansions = [self.expansion(image).token_ids for image in images]
        markers = np.flatnonzero(token_ids == self.marker_id)
        needed = sum(np.count_nonzero(each == self.token_id) for each in expansions)
        if len(markers) != len(images) or np.count_nonzero(token_ids == self.token_id) == needed:
            return token_ids
        first, *others = np.split(token_ids, markers)
        pairs = zip(expansions, others, strict=True)
        return np.concatenate([first, *(part for own, text in pairs for part in (own, text[1:]))])

    def layout(self, token_ids: np.ndarray, images: Sequence[StoredImage]) -> ImageLayout | None:
        """None without images. It refuses placeholders that are not just those of these images."""
        found = np.flatnonzero(token_ids == self.token_id)
        expansions = [self.expansion(image) for image in images]
        patterns = [np.flatnonzero(each.token_ids == self.token_id) for each in expansions]
        if len(found) != (needed := sum(map(len, patterns))):
            raise RolloutError(
                f"The prompt has {len(found)} image placeholders (token {self.token_id}), and its "
                f"{len(images)} images need {needed}. Give each image with the prompt, and none of its "
                "placeholders as text."
            )
        if not images:
            return None
        places = np.split(found, np.cumsum([len(each) for each in patterns[:-1]], dtype=int))
        for number, (own, pattern) in enumerate(zip(places, patterns, strict=True)):
            if not np.array_equal(np.diff(own), np.diff(pattern)):
                raise RolloutError(
                    f"The placeholders of the prompt's image {number} are not those of {images[number]}. "
                    "Give the images in the order of the prompt, and leave padding out."
                )
        grids = [each.grid for each in expansions if each.grid] or None
        return ImageLayout(tuple(images), places, grids, self.family.sees_both_ways)

    def require_unscaled(self, image: StoredImage) -> None:
        """For a trainer that has scaled it already."""
        side = getattr(self._for_pixels, "patch_size", 0) * getattr(self._for_pixels, "merge_size", 0)
        rows, columns = self.expansion(image).grid or (0, 0)
        if (columns * side, rows * side) != image.size:
            raise RolloutError(
                f"The trainer has scaled {image} already, and the engine would scale it again. "
                "Give the engine image_options with a min_pixels and a max_pixels that allow this size."
            )

    def _tiling(self, width: int, height: int) -> Any:
        """Equal for sizes that get the same tokens."""
        if hasattr(self._for_pixels, "get_number_of_image_patches") and not self.family.sees_both_ways:
            return self._for_pixels.get_number_of_image_patches(height, width, {})
        return None

    def _expand(self, image: StoredImage) -> Expansion:
        marker = self._processor.tokenizer.convert_ids_to_tokens(self.marker_id)
        inputs = self._processor(text=[marker], images=[[image.open()]], add_special_tokens=False)
        return Expansion(np.array(inputs["input_ids"][0], np.int32))

    def _set(self, options: Mapping[str, Any]) -> None:
        owners, unknown = (self._for_pixels, self._processor), []
        for name, value in options.items():
            if name in PIXEL_BOUNDS and self.family.sections is not None:
                name, value = "size", {**dict(self._for_pixels.size), PIXEL_BOUNDS[name]: value}
            owner = next((each for each in owners if name in vars(each) or name in dir(type(each))), None)
            if owner is None:
                unknown.append(name)
            else:
                setattr(owner, name, value)
        if unknown:
            raise RolloutError(f"image_options has {list_some(unknown)}, which the model's processor lacks.")
        if getattr(self._for_pixels, "do_pan_and_scan", False):
            raise RolloutError("Pan and scan is not supported. Turn do_pan_and_scan off in image_options.")


def _load(folder: Path, has_grid: bool) -> Any:
    """Of Qwen's, only the part for images, as the whole needs torchvision."""
    from transformers import AutoProcessor  # slow to import

    # Older releases export a stand-in under this name unless torchvision is installed.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        return (AutoImageProcessor if has_grid else AutoProcessor).from_pretrained(
            folder, trust_remote_code=False
        )
    except Exception as error:  # transformers' errors have no common base
        raise RolloutError(f"Cannot load the image processor in {folder}: {error}") from error
