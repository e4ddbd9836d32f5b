"""One name for each tensor of a vision tower, which files and releases of transformers spell differently."""

import re

_TOWER = re.compile(
    r"(?:model\.)?(?P<part>visual|vision_tower|vision_model|multi_modal_projector|connector)\."
    r"(?:vision_model\.)?(?P<rest>.*)"
)
_COMPUTED = ("inv_freq", "position_ids")


def tower_name(name: str) -> str | None:
    """None for any other tensor. `name` has no wrappers."""
    match = _TOWER.fullmatch(name)
    return f"model.{match['part']}.{match['rest']}" if match and not name.endswith(_COMPUTED) else None
