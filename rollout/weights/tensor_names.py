"""Reads through what wrappers add to a tensor's name."""

import re

BESIDE_VISION = "model.language_model."
# What DDP, FSDP, torch.compile, activation checkpointing, PEFT and a vision model add to a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:module|_fsdp_wrapped_module|_orig_mod|_checkpoint_wrapped_module|base_layer"
    r"|base_model\.model|language_model)\."
)
# Rotary tables, which we compute; and the parts for images, for sound and for speculation.
_UNUSED = re.compile(
    r".*rotary_emb\.inv_freq|(?:mtp|model\.visual|(?:model\.)?(?:(?:vision|audio)_tower|vision_(?:model|embed_tokens)"
    r"|embed_(?:vision|audio)|multi_modal_projector))\..*"
)


def checkpoint_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def beside_vision(name: str) -> str:
    """What the text model's `name` becomes in a model that also sees."""
    return BESIDE_VISION + name.removeprefix("model.") if name.startswith("model.") else name


def is_unused(name: str) -> bool:
    return _UNUSED.fullmatch(checkpoint_name(name)) is not None
