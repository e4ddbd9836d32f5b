"""Finds a model's files, on disk or on the hub, and streams its tensors."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from rollout.errors import RolloutError, list_some
from rollout.models.decoder import EMBEDDING
from rollout.models.parameters import SCALES
from rollout.weights.file_names import (
    ADAPTER_CONFIG,
    TEMPLATE_FILES,
    adapter_folder,
    shard_names,
    weight_entry_points,
)
from rollout.weights.hub import HubModel
from rollout.weights.layout import Layout
from rollout.weights.stored import StoredWeights, stored_tower

LOAD_FORMATS = ("safetensors", "dummy")
DESCRIPTION_FILES = ("*.json", *TEMPLATE_FILES, "merges.txt", "tokenizer.model")


def find_model(model: str | os.PathLike[str], *, weights: bool) -> Path:
    """The model's folder. From the hub, weights are fetched only when asked for."""
    folder = _find(model, weights)
    if not os.path.isfile(folder / "config.json"):
        raise RolloutError(f"{folder} has no config.json. Give a model saved in Hugging Face format.")
    return folder


def find_adapter(adapter: str | os.PathLike[str]) -> Path:
    on_hub = HubModel.named(adapter)
    folder = on_hub.fetch_adapter() if on_hub else _local_folder(adapter)
    if not os.path.isfile(adapter_folder(folder) / ADAPTER_CONFIG):
        raise RolloutError(f"{adapter} has no {ADAPTER_CONFIG}. Give an adapter saved in peft's format.")
    return folder


def find_tokenizer(name: str | os.PathLike[str] | None) -> Path | None:
    """The folder of a model or of an adapter, without its weights."""
    return None if name is None else _find(name, weights=False)


def pin(name: str | os.PathLike[str]) -> str:
    """A name that means the same files in any process, and later: NAME@COMMIT, or an absolute path."""
    if on_hub := HubModel.named(name):
        return str(on_hub.pinned())
    return str(_local_folder(name).resolve())


def pin_model(model: str | os.PathLike[str]) -> str:
    """For where an adapter cannot be run."""
    if is_adapter(pinned := pin(model)):
        raise RolloutError(
            f"{model} has an adapter ({ADAPTER_CONFIG}), and a plain model is needed here. "
            "Merge a language model's with `rollout export`, and any other with peft's merge_and_unload."
        )
    find_model(pinned, weights=False)
    return pinned


def is_adapter(name: str | os.PathLike[str]) -> bool:
    on_hub = HubModel.named(name)
    return on_hub.is_adapter() if on_hub else os.path.isfile(_local_folder(name) / ADAPTER_CONFIG)


def has_own_weights(adapter: str) -> bool:
    """transformers takes the base from an adapter's folder if it is there, but never from its repository."""
    folder = Path(adapter)
    if HubModel.named(adapter) or not (folder / "config.json").is_file():
        return False
    return any((folder / name).is_file() for name in weight_entry_points(folder))


def _find(name: str | os.PathLike[str], weights: bool) -> Path:
    on_hub = HubModel.named(name)
    return on_hub.fetch(weights) if on_hub else _local_folder(name)


def _local_folder(model: str | os.PathLike[str]) -> Path:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise RolloutError(f"The model must be a hub name or a folder, not {model!r}.")
    folder = Path(os.path.expanduser(model))  # os.path, unlike Path, raises nothing for an impossible name
    if os.path.isfile(folder):
        raise RolloutError(f"{folder} is a file. Give the model's folder, the one with config.json.")
    if not os.path.isdir(folder):
        raise RolloutError(f"The model folder {folder} does not exist. Check the path.")
    return folder


def read_description(folder: Path) -> dict[str, bytes]:
    """All of a model but its weights and its adapter, by path within its folder."""
    paths = (path for pattern in DESCRIPTION_FILES for path in folder.glob(pattern))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.name != ADAPTER_CONFIG}


def write_description(folder: Path, description: Mapping[str, bytes]) -> None:
    for name, content in description.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def weight_files(folder: Path) -> list[Path]:
    """Every shard, each known to open."""
    entry_points = weight_entry_points(folder)
    entry_point = next((name for name in entry_points if (folder / name).is_file()), None)
    if entry_point is None:
        raise RolloutError(
            f"{folder} has no {' or '.join(entry_points)}. Save the weights as safetensors, "
            "or set load_format to 'dummy' for random ones."
        )
    names = shard_names(folder, entry_point)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise RolloutError(f"{folder} lacks {list_some(missing)}, named in {entry_point}. Fetch it again.")
    for name in names:
        try:
            with safe_open(folder / name, "pt"):
                pass
        except (SafetensorError, OSError) as error:
            raise RolloutError(f"{folder / name} is damaged ({error}). Fetch it again.") from error
    return [folder / name for name in names]


def initial_tensors(
    model: str | os.PathLike[str], config: Any, load_format: str, layout: Layout, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    """Missing or damaged files are refused at the call, before the first tensor is asked for."""
    if load_format == "dummy":
        return random_tensors(layout, device)
    return StoredWeights(weight_files(find_model(model, weights=True)), config).read()


def initial_tower(
    model: str | os.PathLike[str], load_format: str, shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[tuple[str, torch.Tensor]]:
    if load_format != "dummy":
        yield from stored_tower(weight_files(find_model(model, weights=True)))
        return
    generator = torch.Generator().manual_seed(0)
    for name, shape in shapes.items():
        is_gain = len(shape) == 1 and name.endswith("weight")
        yield name, torch.empty(shape).normal_(float(is_gain), 0.02, generator=generator)


def random_tensors(layout: Layout, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """The same on every call, and without touching the global generator."""
    generator = torch.Generator(device).manual_seed(0)
    # Random layers pull a sequence's tokens together, until all choose the same few experts. A benchmark
    # would then read a fraction of the weights, so the embedding must outweigh the layers.
    outweighs = not layout.tied and any(".experts." in name for name in layout.shards)
    for name in layout.shards:
        if layout.is_base(name) and not name.endswith(SCALES):
            mean, spread = (
                float(name.endswith("norm.weight")),
                32 if outweighs and name == EMBEDDING else 0.02,
            )
            values = torch.empty(layout.given_shape(name), dtype=layout.dtype, device=device)
            yield name, values.normal_(mean, spread, generator=generator)
