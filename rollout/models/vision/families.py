"""The models that take images, and what each does with them beyond splicing their embeddings in."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollout.models.general.transformers_internals import causal_lm_class

AXIS_SETTINGS = ("mrope_section", "mrope_interleaved")
PLACEHOLDER_SETTINGS = ("image_token_id", "video_token_id", "audio_token_id")


@dataclass(frozen=True)
class Family:
    text_module: str = "language_model"
    text_type: str | None = None
    """The plain model that computes the same as its text model, if that has a type of its own."""
    sections: tuple[int, int, int] | None = None
    """If its rotation has three axes, how many frequencies each has by default."""
    interleaves_axes: bool = False
    sees_both_ways: bool = False
    marker_setting: str = "image_token_id"
    """Names the token that the chat template writes for an image."""

    def axes(self, text_config: Any, frequencies: int) -> np.ndarray:
        """The axis that each frequency turns by."""
        sections = text_config.rope_parameters.get("mrope_section", self.sections)
        if not self.interleaves_axes:
            return np.repeat(np.arange(3), sections)
        axes = np.zeros(frequencies, np.int64)
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
        return axes


QWEN3_5 = Family(sections=(11, 11, 10), interleaves_axes=True)
FAMILIES = {
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5,
    "qwen3_vl": Family(text_type="qwen3", sections=(24, 20, 20), interleaves_axes=True),
    "qwen2_5_vl": Family(text_type="qwen2", sections=(16, 24, 24)),
    "gemma3": Family(sees_both_ways=True, marker_setting="boi_token_id"),
    # These only splice.
    "idefics3": Family(text_module="text_model"),
    "llava": Family(),
}


def text_config_of(whole: Any) -> Any:
    """Of a causal language model that also sees or hears, the text model's. Else `whole` itself."""
    text, family = getattr(whole, "text_config", None), FAMILIES.get(whole.model_type)
    if text is None or not (family or (causal_lm_class(whole) and causal_lm_class(text))):
        return whole
    if family and family.text_type:
        text = _as_plain_model(text, family.text_type)
    if hasattr(whole, "tie_word_embeddings"):
        text.tie_word_embeddings = whole.tie_word_embeddings
    if getattr(whole, "eos_token_id", None) is not None:
        text.eos_token_id = whole.eos_token_id
    named = {getattr(whole, setting, None) for setting in PLACEHOLDER_SETTINGS}
    text.placeholder_ids = sorted(token for token in named if token is not None and token < text.vocab_size)
    return text


def placeholder_ids_of(config: Any) -> list[int]:
    """The tokens that stand for a part of an image, a video or a sound, and are never drawn."""
    return getattr(config, "placeholder_ids", [])


def _as_plain_model(text: Any, model_type: str) -> Any:
    from transformers import AutoConfig  # slow to import

    settings = {key: value for key, value in text.to_dict().items() if key != "model_type"}
    rope = {key: value for key, value in text.rope_parameters.items() if key not in AXIS_SETTINGS}
    return AutoConfig.for_model(model_type, **settings | {"rope_parameters": rope})
