"""Settles whether an engine takes images, and checks each prompt's."""

from dataclasses import dataclass
from typing import Self

from rollout.engine.text import EncodedPrompt, TextCodec
from rollout.errors import RolloutError
from rollout.images.layout import ImageLayout
from rollout.models.adapter import AdapterSpec
from rollout.models.general.model import GeneralModel
from rollout.models.interface import Model
from rollout.models.vision.processor import ImageProcessor


@dataclass(frozen=True)
class ImageInput:
    processor: ImageProcessor | None
    obstacle: str = ""
    """Why there is no processor."""
    prefill_chunk_tokens: int = 0

    @classmethod
    def choose(
        cls,
        wanted: bool | None,
        codec: TextCodec,
        model: Model,
        adapter: AdapterSpec | None,
        chunk_tokens: int,
    ) -> Self:
        """With None, it takes images if it can. Text never depends on that."""
        if wanted not in (None, True, False):
            raise RolloutError(f"images must be true, false or null, not {wanted!r}.")
        if wanted is False:
            return cls(None, "The engine was started with images set to false.")
        try:
            processor = codec.image_processor
            if isinstance(model, GeneralModel) and processor.family.sections is not None:
                raise RolloutError("The general path lacks the rotation that this model's images need.")
            if adapter and adapter.adapts_vision:
                raise RolloutError(
                    "The adapter also changes the vision tower, which the engine cannot run. "
                    "Leave the tower out of its targets, or merge it."
                )
        except RolloutError as error:
            if wanted or codec.image_options:
                raise
            return cls(None, str(error))
        return cls(processor, prefill_chunk_tokens=chunk_tokens)

    def layout_of(self, prompt: EncodedPrompt) -> ImageLayout | None:
        if self.processor is None:
            if prompt.images:
                raise RolloutError(self.obstacle)
            return None
        if not (layout := self.processor.layout(*prompt)):
            return None
        if prompt.token_ids[-1] == self.processor.token_id:
            raise RolloutError("A prompt cannot end with an image's placeholder. Put some text after it.")
        if (longest := max(map(len, layout.spans), default=0)) > self.prefill_chunk_tokens:
            raise RolloutError(f"This model needs prefill_chunk_tokens of at least {longest} for an image.")
        return layout
