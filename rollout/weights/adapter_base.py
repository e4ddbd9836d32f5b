"""The base that an adapter belongs to: where it is, and whether a model is the same one."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

from rollout.errors import RolloutError, list_some, prefixed_errors
from rollout.memory.checksums import Checksums
from rollout.models.adapter import AdapterSpec
from rollout.models.registry import read_config, read_json
from rollout.weights.adapters import read_metadata
from rollout.weights.file_names import ADAPTER_CONFIG, adapter_folder
from rollout.weights.files import find_adapter, find_model, has_own_weights, is_adapter, pin, weight_files
from rollout.weights.hub import HubModel
from rollout.weights.stored import StoredWeights
from rollout.weights.tensor_names import checkpoint_name, is_unused

logger = logging.getLogger(__name__)
# The keys under which our trainer describes the base, in the metadata of an adapter's file.
FINGERPRINT, QUANTIZATION, DTYPE = "base_fingerprint", "base_quantization", "base_dtype"
WHOLE_CHECKSUMS = "base"  # in place of those, in checkpoints of formats 1 and 2
FINGERPRINT_VALUES = 2**14
HOW_TO_NAME = (
    "Name the base yourself: model.path=BASE lora.path=ADAPTER, Engine(BASE, adapter=ADAPTER), "
    "or rollout export --base BASE."
)

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class ModelChoice:
    """What a model's name stands for, under names that mean the same files in any process."""

    base: str
    adapter: str | None
    quantization: str | None

    def require_adapters_base(self, load_format: str) -> None:
        if self.adapter is not None and load_format != "dummy":
            require_same_base(find_adapter(self.adapter), find_model(self.base, weights=True))


def choose_model(
    model: Name,
    adapter: Name | AdapterSpec | None = None,
    quantization: str | None = None,
    pin: Callable[..., str] = pin,
) -> ModelChoice:
    """`model` may be an adapter. An adapter keeps the quantization that it was trained with, by default."""
    base = pin(model)
    stored = None if adapter is None or isinstance(adapter, AdapterSpec) else pin(adapter)
    if is_adapter(base):
        has_base = has_own_weights(base)
        if adapter is None:
            stored = base
        elif not has_base and stored != base:
            raise RolloutError(f"{model} is itself an adapter, and only one can be run. Give its base.")
        base = base if has_base else _named_base(base, pin)
    find_model(base, weights=False)
    if stored is not None:
        quantization = quantization or read_metadata(find_adapter(stored)).get(QUANTIZATION)
    return ModelChoice(base, stored, quantization)


def base_settings(folder: Path) -> dict[str, str | None]:
    """How an adapter's config names this base."""
    on_hub = HubModel.cached_in(folder)
    name, revision = (on_hub.repo, on_hub.revision) if on_hub else (str(folder.resolve()), None)
    return {"base_model_name_or_path": name, "revision": revision}


def fingerprint(folder: Path) -> dict[str, int]:
    """A checksum of each tensor's first values. It is quick, and the same in other shards or float32."""
    checksums = Checksums(torch.bfloat16)
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if not is_unused(name):
                    checksums.add(checkpoint_name(name), file.get_tensor(name).flatten()[:FINGERPRINT_VALUES])
    return checksums.result()


def require_same_base(adapter: Path, base: Path, present: Mapping[str, int] | None = None) -> None:
    """`present` is the base's fingerprint, if it is known already."""
    metadata = read_metadata(adapter)
    named = read_json(adapter_folder(adapter) / ADAPTER_CONFIG).get("base_model_name_or_path")
    if recorded := _checksums_under(FINGERPRINT, metadata):
        present = present or fingerprint(base)
        shared = [name for name in recorded if name in present]
        changed = [name for name in shared if recorded[name] != present[name]]
    elif recorded := _checksums_under(WHOLE_CHECKSUMS, metadata):
        changed = _changed_tensors(recorded, base)
    else:
        # Only a name is known, and copies of one model go by many. So the user's choice stands.
        given = str(base_settings(base)["base_model_name_or_path"])
        if named and base != adapter and Path(str(named)).name != Path(given).name:
            logger.warning("The adapter in %s was made for %s, and is run on %s.", adapter, named, given)
        return
    if changed:
        raise RolloutError(
            f"The adapter in {adapter} was trained on other base weights than {base} has now "
            f"({list_some(changed)}). Use the model that {named} was then."
        )


def _named_base(adapter: str, pin: Callable[..., str]) -> str:
    settings = read_json(find_adapter(adapter) / ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not isinstance(name, str) or not name:
        raise RolloutError(f"{adapter} is an adapter whose {ADAPTER_CONFIG} names no base. {HOW_TO_NAME}")
    if revision and HubModel.named(name):
        name = f"{name}@{revision}"
    with prefixed_errors(f"{adapter} is an adapter for {name}, which cannot be used. {HOW_TO_NAME} "):
        base = pin(name)
        if is_adapter(base) and not has_own_weights(base):
            raise RolloutError("That is an adapter too, which `rollout export` turns into a model.")
    return base


def _checksums_under(key: str, metadata: Mapping[str, str]) -> dict[str, int]:
    with suppress(KeyError, TypeError, ValueError):  # other programs may use the key otherwise
        return dict(json.loads(metadata[key]))
    return {}


def _changed_tensors(recorded: Mapping[str, int], base: Path) -> list[str]:
    """Of those that the files hold as the trainer did. A run in float16 had rounded them to that first."""
    stored = StoredWeights(weight_files(base), read_config(base))
    names = [name for name, tensor in stored.outline.items() if tensor.itemsize > 1]
    changed = []
    for name, tensor in stored.read(name for name in names if checkpoint_name(name) in recorded):
        checksums = Checksums(torch.bfloat16)
        checksums.add("as stored", tensor)
        checksums.add("from float16", tensor.half())
        if recorded[checkpoint_name(name)] not in checksums.result().values():
            changed.append(name)
    return changed
