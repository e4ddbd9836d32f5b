"""Reads through what wrappers add to a tensor's name."""

import re
from collections.abc import Iterable

from rollout.models.vision.names import tower_name

TEXT_MODULES = ("language_model", "text_model")
# What DDP, FSDP, torch.compile, activation checkpointing, PEFT and a vision model add to a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:module|_fsdp_wrapped_module|_orig_mod|_checkpoint_wrapped_module|base_layer"
    rf"|base_model\.model|{'|'.join(TEXT_MODULES)})\."
)
# Rotary tables, which we compute; and the parts for images, for sound and for speculation.
_UNUSED = re.compile(
    r".*rotary_emb\.inv_freq|(?:mtp|(?:model\.)?(?:visual|(?:vision|audio)_tower|vision_(?:model|embed_tokens)"
    r"|embed_(?:vision|audio)|multi_modal_projector|connector))\..*"
)


def checkpoint_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def text_module_in(names: Iterable[str]) -> str | None:
    """What a model that also sees calls its text model, if these are the names of one."""
    parts = {part for name in names for part in name.split(".")}
    return next((module for module in TEXT_MODULES if module in parts), None)


def beside_vision(name: str, text_module: str | None) -> str:
    """What the text model's `name` becomes in the whole model."""
    is_inside = text_module and name.startswith("model.")
    return f"model.{text_module}.{name.removeprefix('model.')}" if is_inside else name


def name_in_tower(name: str) -> str | None:
    return tower_name(checkpoint_name(name))


def is_unused(name: str) -> bool:
    """By the text model."""
    return _UNUSED.fullmatch(checkpoint_name(name)) is not None
