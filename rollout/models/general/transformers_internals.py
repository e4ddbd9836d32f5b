"""Every use of transformers' private parts. It is imported late, being slow."""

import copy
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from rollout.errors import RolloutError, list_some

UNMASKED, MASKED, EAGER = "rollout_unmasked", "rollout_masked", "eager"
"""Attention implementations. The first two call the functions that `route_attention` gives a model."""
ATTEND, MAKE_MASK = "rollout_attend", "rollout_make_mask"
# Causal masks and index ranges, which checkpoints from older releases of transformers hold.
OLD_BUFFERS = r"\.(attn|attention)\.(masked_)?bias$|\.position_ids$|\.inv_freq$"


def fetch_if_present(repo: str, commit: str, name: str) -> bool:
    """Whether the hub's cache now has the file. The hub is not asked about one that is known to be absent."""
    from transformers.utils import cached_file

    found = cached_file(
        repo,
        name,
        revision=commit,
        _commit_hash=commit,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_gated_repo=False,
    )
    return isinstance(found, str)


def causal_lm_class(config: Any) -> Any | None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def uses_attention_interface(model_class: type) -> bool:
    modules = [sys.modules.get(base.__module__) for base in model_class.__mro__]
    return any(
        hasattr(module, "ALL_ATTENTION_FUNCTIONS") and module.__name__ != "transformers.modeling_utils"
        for module in modules
        if module is not None
    )


def empty_model(config: Any, dtype: torch.dtype) -> Any:
    """What checkpoints hold is on the meta device. The other buffers are computed, on the CPU."""
    from transformers import AutoModelForCausalLM

    # Always named: a config.json may ask for kernels from the hub, which would run downloaded code.
    options = {"attn_implementation": EAGER, "experts_implementation": EAGER, "trust_remote_code": False}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, **options)
    return _with_computed_buffers(model)


def empty_tower(config: Any, dtype: torch.dtype, text_module: str) -> Any:
    """Likewise, all of a model with vision but its text model and its head."""
    from transformers import AutoModel

    options = {"attn_implementation": "sdpa", "trust_remote_code": False}
    with torch.device("meta"):
        model = AutoModel.from_config(copy.deepcopy(config), dtype=dtype, **options)
    delattr(model, text_module)
    return _with_computed_buffers(model)


def grid_of(image_processor: Any, width: int, height: int) -> tuple[int, int]:
    """The rows and columns of tokens that Qwen's processor makes of an image of this size."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    side, bounds = image_processor.patch_size * image_processor.merge_size, image_processor.size
    height, width = smart_resize(height, width, side, bounds["shortest_edge"], bounds["longest_edge"])
    return height // side, width // side


def _with_computed_buffers(model: Any) -> Any:
    stored = model.state_dict(keep_vars=True)
    for tensor in stored.values():
        tensor._is_hf_initialized = True
    computed = [name for name, _ in model.named_buffers(remove_duplicate=False) if name not in stored]
    for name in computed:
        buffer = torch.zeros_like(model.get_buffer(name), device="cpu")
        set_tensor(model, name, buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer)
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        model.initialize_weights()  # as from_pretrained does
    if unset := [name for name in computed if model.get_buffer(name).isnan().any()]:
        raise RolloutError(f"its _init_weights does not compute {list_some(unset, 2)}")
    for module in model.modules():
        _fix_rotation(module)
    return model.eval().requires_grad_(False)


def set_tensor(model: Any, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    if isinstance(getattr(module, attribute), torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, requires_grad=False)
    setattr(module, attribute, tensor)


def stored_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those that checkpoints hold, such as a router's bias."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def is_kept_in_fp32(model: Any, name: str) -> bool:
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def route_attention(
    model: Any,
    implementation: str,
    attend: Callable[..., Any] | None = None,
    make_mask: Callable[..., Any] | None = None,
) -> None:
    """transformers' registries are global, so what they hold only hands on to the model's own functions."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(UNMASKED, _attend)
    AttentionInterface.register(MASKED, _attend)
    AttentionMaskInterface.register(MASKED, _make_mask)
    for module in model.modules():
        setattr(module, ATTEND, attend)
        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation = implementation  # type: ignore[union-attr]
            setattr(config, MAKE_MASK, make_mask)


def is_plain_linear(module: torch.nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return type(module) in (torch.nn.Linear, Conv1D)


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it takes (hidden states, the chosen experts, their shares), as the experts interface has it."""
    return hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")


def apply_gate(experts: Any, product: torch.Tensor) -> torch.Tensor:
    return experts._apply_gate(product)


class Conversions:
    """From the names and shapes in a checkpoint to those of the modules, by transformers' own mappings."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self._model, self._known = model, model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        self._ignored = [OLD_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())]
        self._computed = dict(model.named_buffers()).keys() - self._known.keys()

    @staticmethod
    def in_order(names: Iterable[str]) -> list[str]:
        """Experts are stacked in this order."""
        from transformers.core_model_loading import dot_natural_key

        return sorted(names, key=dot_natural_key)

    def target_of(self, stored: str) -> tuple[str, str | None] | None:
        """The first tensor that it goes into, and the pattern of any conversion. None if it is of no use."""
        from transformers.core_model_loading import rename_source_key

        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(stored, self._renamings, self._converters, prefix, self._known)
        if name in self._known:
            return name, pattern
        if stored in self._known:
            return stored, None
        if name in self._computed or any(re.search(ignored, name) for ignored in self._ignored):
            return None
        return stored, None

    def convert(self, target: str, parts: list[tuple[str, str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """Each part is a stored name, its pattern and its tensor."""
        matching = [entry for entry in self._converters if parts[0][1] in entry.source_patterns]
        converter = copy.deepcopy(matching[-1])
        for stored, pattern, tensor in parts:
            converter.add_tensor(target, stored, pattern, tensor)
        results = converter.convert(target, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def _fix_rotation(module: Any) -> None:
    """These kinds ask the device for the longest position, to no effect at any length that we accept."""

    def fixed(kind: str) -> str:
        return "default" if kind in ("dynamic", "longrope") else kind

    kinds = getattr(module, "rope_type", None)
    if isinstance(kinds, str):
        module.rope_type = fixed(kinds)
    elif isinstance(kinds, dict):
        module.rope_type = {layer_type: fixed(kind) for layer_type, kind in kinds.items()}


def _attend(module: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
    return getattr(module, ATTEND)(module, *arguments, **options)


def _make_mask(*, config: Any, **options: Any) -> Any:
    return getattr(config, MAKE_MASK)(**options)
