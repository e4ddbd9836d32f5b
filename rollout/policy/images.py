"""Checks a call's images on the driver, where a refusal leaves no rank waiting for another."""

from dataclasses import replace
from functools import cached_property

from rollout.config import PolicyConfig
from rollout.errors import RolloutError, prefixed_errors
from rollout.models.vision.processor import ImageProcessor
from rollout.training.interface import load_trainer_class
from rollout.training.sequences import TokenSequence
from rollout.weights.files import find_model


class TrainerImages:
    def __init__(self, config: PolicyConfig) -> None:
        self._config = config

    def with_layout(self, sequence: TokenSequence, name: str) -> TokenSequence:
        """It also refuses placeholders without their images, which would be read as text."""
        processor = self._processor
        with prefixed_errors(f"{name}: "):
            if isinstance(processor, str):
                if sequence.images:
                    raise RolloutError(processor)
                return sequence
            layout = processor.layout(sequence.token_ids, sequence.images)
            if layout and any(sequence.loss_mask[places].any() for places in layout.places):
                raise RolloutError("An image's placeholder cannot be a target.")
        return replace(sequence, image_layout=layout) if layout else sequence

    @cached_property
    def _processor(self) -> ImageProcessor | str:
        """Or why there is none."""
        try:
            return trainers_processor(self._config)
        except RolloutError as error:
            return str(error)


def trainers_processor(config: PolicyConfig) -> ImageProcessor:
    """Refuses unless all of the trainer's models take images, and in the same way."""
    if config.engine.images is False:
        raise RolloutError("engine.images is false.")
    processor = ImageProcessor(find_model(config.model.path, weights=False), config.model.image_options)
    if not load_trainer_class(config.trainer.class_path).supports_images:
        raise RolloutError(f"For images, {config.trainer.class_path} needs supports_images = True.")
    for name, path in config.other_models.items():
        with prefixed_errors(f"{name}.path={path} cannot be used. "):
            other = ImageProcessor(find_model(path, weights=False), config.model.image_options)
            if (other.family, other.token_id) != (processor.family, processor.token_id):
                raise RolloutError("It does not take images as the model does.")
    return processor
