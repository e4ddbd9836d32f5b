"""Reads an adapter in peft's format, and refuses one that is more than plain LoRA on this model."""

import logging
import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from rollout.errors import RolloutError, list_some, prefixed_errors, require_number
from rollout.models.adapter import EXPERT_MATRICES, AdapterSpec, MatrixShape, Target
from rollout.models.registry import read_json
from rollout.weights.adapter_layout import INNER, factor_of
from rollout.weights.file_names import ADAPTER_CONFIG, ADAPTER_FILE, adapter_folder
from rollout.weights.files import find_adapter
from rollout.weights.stored import require_intact, stored_checksums
from rollout.weights.tensor_names import beside_vision, is_unused, text_module_in

logger = logging.getLogger(__name__)
# Any other setting that is switched on is refused, so a variant that peft adds later is never run as plain.
PLAIN_SETTINGS = {
    # Read here.
    *("peft_type", "task_type", "bias", "init_lora_weights", "peft_version"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora"),
    # They say where the adapter is, which its tensors show.
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "ensure_weight_tying"),
    # They only describe it, or count only in its training or beside a setting that is refused.
    *("base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "runtime_config"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "unsloth_fixed"),  # from ms-swift and Unsloth
}
BASE_KEEPING_INITIALISATIONS = ("gaussian", "eva", "orthogonal", "nora", "mica")
TRANSPOSING_RELEASES = ("0.18.", "0.19.")  # of peft, which may have swapped an expert's inputs and outputs
MERGE_ADVICE = "Merge it with peft's merge_and_unload, and give the saved result as the model."
_ONE_EXPERT = re.compile(r"\.experts\.[0-9]+\.")

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class StoredAdapter:
    spec: AdapterSpec
    tensors: dict[str, torch.Tensor]
    """Under peft's names."""


def read_adapter(adapter: str | os.PathLike[str], adaptable: Mapping[str, MatrixShape]) -> StoredAdapter:
    """`adapter` is a folder, or a name on the hub."""
    folder = adapter_folder(find_adapter(adapter))
    settings = read_json(folder / ADAPTER_CONFIG)
    with prefixed_errors(f"The adapter {adapter} cannot be used. "):
        require_plain_lora(settings)  # first, as other kinds have other files too
        tensors = _without_copies(_read_tensors(folder / ADAPTER_FILE))
        spec = spec_of(settings, {name: tensor.shape for name, tensor in tensors.items()}, adaptable)
    unused = {name: tensors.pop(name) for name in list(tensors) if is_unused(name)}
    adapts_vision = any(".lora_A." not in name and tensor.any() for name, tensor in unused.items())
    if adapts_vision:
        logger.warning("Of %s, only the text model's part is used and saved, not that for images.", adapter)
    return StoredAdapter(replace(spec, adapts_vision=adapts_vision), tensors)


def spec_of(settings: Mapping[str, Any], shapes: Shapes, adaptable: Mapping[str, MatrixShape]) -> AdapterSpec:
    """From peft's config and the shapes of the adapter's tensors, for a model with these matrices."""
    require_plain_lora(settings)
    layers = _factors_by_layer(shapes)
    text_module = text_module_in(shapes)
    targets = {}
    for layer, factors in layers.items():
        name = _target_name(layer, layers, adaptable)
        # Patterns are matched against the names in the whole model that peft wrapped.
        rank, scale = _rank_and_scale(beside_vision(name, text_module), settings)
        targets[name] = Target(adaptable[name], rank, scale)
        _require_fit(name, targets[name], (factors["A"], factors["B"]))
    experts = [target.shape for target in targets.values() if target.shape.experts]
    hides_orientation = experts and all(shape.inputs == shape.outputs for shape in experts)
    if hides_orientation and str(settings.get("peft_version")).startswith(TRANSPOSING_RELEASES):
        raise RolloutError(
            f"peft {settings['peft_version']} may have stored its experts' factors transposed. {MERGE_ADVICE}"
        )
    return AdapterSpec(targets)


def settings_of(spec: AdapterSpec, text_module: str | None) -> dict[str, Any]:
    """The config from which peft builds this adapter, without the name of its base."""
    [((rank, scale), _)] = Counter((each.rank, each.scale) for each in spec.targets.values()).most_common(1)
    modules: list[str] = []
    parameters: list[str] = []
    ranks, alphas = {}, {}
    for name, target in spec.targets.items():
        # Whole names, since peft takes an MLP's short ones to mean a mixture's experts. A model with vision
        # can be loaded with it or without.
        for spelling in dict.fromkeys((beside_vision(name, text_module), name)):
            (parameters if target.shape.experts else modules).append(spelling)
            if (target.rank, target.scale) != (rank, scale):
                ranks[re.escape(spelling)] = target.rank
                alphas[re.escape(spelling)] = _alpha(target.rank, target.scale)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": _alpha(rank, scale),
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "target_modules": modules,
        "target_parameters": parameters or None,
    }


def differing_targets(first: AdapterSpec, second: AdapterSpec) -> list[str]:
    """Those that only one has, or with another rank or scale. A scale may have been stored as an alpha."""

    def is_same(one: Target | None, other: Target | None) -> bool:
        return bool(one and other and one.rank == other.rank and math.isclose(one.scale, other.scale))

    names = {**first.targets, **second.targets}
    return [name for name in names if not is_same(first.targets.get(name), second.targets.get(name))]


def require_plain_lora(settings: Mapping[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise RolloutError(f"Its peft_type is {kind!r}, and only LORA can be run. {MERGE_ADVICE}")
    if (task := settings.get("task_type")) not in (None, "CAUSAL_LM"):
        raise RolloutError(f"Its task_type is {task!r}. Use an adapter of a causal language model.")
    start = settings.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in BASE_KEEPING_INITIALISATIONS:
        raise RolloutError(
            f"Its init_lora_weights={start!r} changes the base too, and the adapter does not hold that "
            f"change. {MERGE_ADVICE}"
        )
    others = {name: value for name, value in settings.items() if value and name not in PLAIN_SETTINGS}
    if settings.get("bias") not in (None, "none"):
        others["bias"] = settings["bias"]
    if others:
        named = list_some(f"{name}={value!r}" for name, value in sorted(others.items()))
        raise RolloutError(f"It has {named}, and only plain LoRA can be run. {MERGE_ADVICE}")


def read_metadata(folder: Path) -> dict[str, str]:
    """Empty if the file does not open, which `read_adapter` reports."""
    try:
        with safe_open(adapter_folder(folder) / ADAPTER_FILE, "pt") as file:
            return file.metadata() or {}
    except (OSError, SafetensorError):
        return {}


def _read_tensors(path: Path) -> dict[str, torch.Tensor]:
    if not path.is_file():
        raise RolloutError(
            f"It has no {path.name}. An adapter_model.bin is a pickle, and is never opened: save the adapter "
            "again with peft's safe_serialization=True."
        )
    try:
        with safe_open(path, "pt") as file:
            checksums = stored_checksums(file)
            # Copies, as the file may be replaced or removed while they are in use.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (no dict)
    except (OSError, SafetensorError) as error:
        raise RolloutError(f"{path} is damaged ({error}). Fetch it again.") from error
    for name, tensor in tensors.items():
        require_intact(name, tensor, checksums, path)
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            raise RolloutError(f"{name} has dtype {tensor.dtype}. Save unquantized floating-point factors.")
        if not tensor.isfinite().all():
            raise RolloutError(
                f"{name} has values that are NaN or infinite. Use an adapter from before the training "
                "diverged."
            )
    return tensors


def _without_copies(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Our checkpoints of a model with vision may have each factor under the text model's own name too."""
    originals = {name.replace("language_model.", ""): name for name in tensors if "language_model." in name}
    copies = {
        name for name in originals.keys() & tensors.keys() if tensors[name].equal(tensors[originals[name]])
    }
    return {name: tensor for name, tensor in tensors.items() if name not in copies}


def _factors_by_layer(shapes: Shapes) -> dict[str, dict[str, tuple[int, ...]]]:
    """The shapes of A and B, by the name of peft's layer."""
    factors = {name: factor_of(name) for name in shapes if not is_unused(name)}
    if others := [name for name, factor in factors.items() if factor is None]:
        raise RolloutError(
            f"It has {list_some(others)}. Only the two factors of linear layers can be run, and no "
            f"embedding, head, bias or whole module. {MERGE_ADVICE}"
        )
    layers: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, factor in factors.items():
        assert factor is not None
        if factor[1] in layers.setdefault(factor[0], {}):
            raise RolloutError(f"It has lora_{factor[1]} of {factor[0]} twice. Give one adapter at a time.")
        if len(shapes[name]) != 2:
            raise RolloutError(f"{name} has shape {tuple(shapes[name])}, and a factor is a matrix.")
        layers[factor[0]][factor[1]] = tuple(shapes[name])
    if lacking := [
        f"{layer}.lora_{part}" for layer, found in layers.items() for part in "AB" if part not in found
    ]:
        raise RolloutError(f"It lacks {list_some(lacking)}. Save it again.")
    if not layers:
        raise RolloutError("It has no factors for the text model. Save it again, with all of its weights.")
    return layers


def _target_name(layer: str, layers: Mapping[str, Shapes], adaptable: Mapping[str, MatrixShape]) -> str:
    if layer in adaptable:
        return layer
    if _ONE_EXPERT.search(layer):
        raise RolloutError(
            f"It adapts experts one by one, as in {layer}, and this model holds them fused. Load it with "
            "today's peft, which converts it, and save it again."
        )
    first, second = (f"{layer.removesuffix(INNER)}.{matrix}" for matrix in EXPERT_MATRICES)
    if first not in adaptable or not adaptable[first].experts:
        raise RolloutError(
            f"It adapts {layer}. Either it is for another model, or that is an embedding, a head, a router "
            f"or another part on which the engine runs no adapter. {MERGE_ADVICE}"
        )
    if layer.endswith(INNER):
        return first
    # peft's name does not say which matrix a lone layer adapts.
    sizes = {layers[layer]["A"][1], layers[layer]["B"][0]}
    is_first = layer + INNER not in layers and sizes == {adaptable[first].inputs, adaptable[first].outputs}
    is_second = (layers[layer]["B"][0], layers[layer]["A"][1]) == adaptable[second][:2]
    return first if is_first and not is_second else second


def _rank_and_scale(name: str, settings: Mapping[str, Any]) -> tuple[int, float]:
    rank = _setting_for(name, settings, "r", "rank_pattern")
    alpha = _setting_for(name, settings, "lora_alpha", "alpha_pattern")
    require_number("Its r", rank, 1, 2**16)
    require_number("Its lora_alpha", alpha, -1e9, 1e9)
    return int(rank), alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _setting_for(name: str, settings: Mapping[str, Any], key: str, patterns_key: str) -> Any:
    """The first pattern that matches the end of the name counts, as in peft."""
    patterns = settings.get(patterns_key) or {}
    try:
        found = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
        return next(found, settings.get(key))
    except (AttributeError, re.error) as error:
        raise RolloutError(f"Its {patterns_key} must map regular expressions to numbers: {error}.") from None


def _require_fit(name: str, target: Target, found: tuple[tuple[int, ...], tuple[int, ...]]) -> None:
    if found == (needed := target.factor_shapes):
        return
    if target.shape.experts and found == (needed[1][::-1], needed[0][::-1]):
        raise RolloutError(
            f"Its factors for {name} are transposed, as older releases of peft stored those of experts. "
            "Merge it with the release that saved it, and give the result as the model."
        )
    raise RolloutError(
        f"Its factors for {name} have shapes {found[0]} and {found[1]}, but at rank {target.rank} this model "
        f"needs {needed[0]} and {needed[1]}. It is for another model, or its config is another adapter's."
    )


def _alpha(rank: int, scale: float) -> float:
    """An integer where it can be, which some readers require."""
    return round(rank * scale) if round(rank * scale) / rank == scale else rank * scale
