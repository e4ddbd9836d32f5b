"""A checkpoint's tensors, under the names and in the shapes that a model's modules have."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from rollout.errors import RolloutError
from rollout.memory.checksums import checksums_of
from rollout.models.general.transformers_internals import Conversions, empty_model
from rollout.models.registry import ARCHITECTURES
from rollout.weights import mxfp4
from rollout.weights.tensor_names import checkpoint_name, is_unused, name_in_tower


class Recipe(NamedTuple):
    """Makes tensors of the model from those in the files."""

    sources: list[str]
    make: Callable[[list[torch.Tensor]], dict[str, torch.Tensor]]


class StoredWeights:
    def __init__(self, files: list[Path], config: Any) -> None:
        """Reads only the files' headers."""
        self._file_of: dict[str, Path] = {}
        shapes: dict[str, torch.Tensor] = {}
        self._checksums: dict[str, int] = {}
        for path in files:
            with safe_open(path, "pt") as file:
                self._checksums |= stored_checksums(file)
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if self._file_of.setdefault(name, path) != path:
                        raise RolloutError(
                            f"The checkpoint has {name} twice, once in {path}. Fetch it again."
                        )
                    shapes[name] = file.get_tensor(name).to("meta")
        names = [name for name in shapes if not is_unused(name)]
        # The native models' layout takes their checkpoints' names, and so needs no room for a whole layer.
        is_native = config.model_type in ARCHITECTURES
        self.outline: dict[str, torch.Tensor] = {}
        """On the meta device."""
        self._recipe_of: dict[str, Recipe] = {}
        for recipe in _native_recipes(names) if is_native else _converting_recipes(names, config):
            for name, tensor in recipe.make([shapes[source] for source in recipe.sources]).items():
                if name in self.outline:
                    raise RolloutError(f"The checkpoint has {name} twice, once as {recipe.sources[0]}.")
                self.outline[name], self._recipe_of[name] = tensor, recipe

    def read(self, names: Iterable[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """By default, all of them."""
        # The last file stays open, as its header can have thousands of entries.
        opened = lru_cache(1)(lambda path: safe_open(path, "pt"))

        def read_source(source: str) -> torch.Tensor:
            tensor = opened(self._file_of[source]).get_tensor(source)
            require_intact(source, tensor, self._checksums, self._file_of[source])
            return tensor

        made: dict[str, torch.Tensor] = {}
        for name in self.outline if names is None else names:
            if name not in made:
                sources, make = self._recipe_of[name]
                made = make([read_source(source) for source in sources])
            yield name, made.pop(name)


def stored_tower(files: list[Path]) -> Iterator[tuple[str, torch.Tensor]]:
    """The vision tower's tensors, under the names that it is held by."""
    for path in files:
        with safe_open(path, "pt") as file:
            checksums = stored_checksums(file)
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if held := name_in_tower(name):
                    require_intact(name, tensor := file.get_tensor(name), checksums, path)
                    yield held, tensor


def stored_checksums(file: Any) -> dict[str, int]:
    """Those that our trainer puts in the header of a safetensors file. Other files have none."""
    with suppress(KeyError, ValueError, AttributeError):
        checksums = json.loads((file.metadata() or {})["checksums"])
        return {name: checksum for name, checksum in checksums.items() if isinstance(checksum, int)}
    return {}


def require_intact(name: str, tensor: torch.Tensor, checksums: Mapping[str, int], path: Path) -> None:
    if name in checksums and checksums_of({name: tensor})[name] != checksums[name]:
        raise RolloutError(
            f"{path} is damaged: {name} does not have the checksum that it was saved with. Copy it again. "
            "If you changed it on purpose, save it without the checksums in its metadata."
        )


def _native_recipes(names: list[str]) -> Iterator[Recipe]:
    known = set(names)
    for name in names:
        if not name.endswith((mxfp4.BLOCKS, mxfp4.SCALES)):
            yield Recipe([name], partial(_renamed, name))
            continue
        weight = name.rpartition("_")[0]
        pair = [weight + mxfp4.BLOCKS, weight + mxfp4.SCALES]
        if missing := set(pair) - known:
            raise RolloutError(f"The checkpoint has {name}, but lacks {missing.pop()}. Fetch it again.")
        if name == pair[0]:
            yield Recipe(pair, partial(_dequantised, weight))


def _converting_recipes(names: list[str], config: Any) -> Iterator[Recipe]:
    conversions = Conversions(empty_model(config, torch.float32))
    parts_of: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in conversions.in_order(names):
        match conversions.target_of(checkpoint_name(name)):
            case target, None:
                yield Recipe([name], partial(_renamed, target))
            case target, str() as pattern:
                parts_of[target][name] = pattern
    for target, parts in parts_of.items():
        yield Recipe(list(parts), partial(_converted, conversions, target, parts))


def _renamed(name: str, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensors[0]}


def _dequantised(name: str, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: mxfp4.dequantise(name, *tensors)}


def _converted(
    conversions: Conversions, target: str, patterns: dict[str, str], tensors: list[torch.Tensor]
) -> dict[str, torch.Tensor]:
    try:
        return conversions.convert(target, list(zip(patterns, patterns.values(), tensors, strict=True)))
    except Exception as error:  # transformers' conversions raise whatever their operations do
        raise RolloutError(f"The checkpoint's tensors do not make up {target}: {error}") from error
