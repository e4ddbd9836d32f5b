"""For an adapter that is not plain LoRA, and that the trainer merges and unmerges around each sync."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from rollout.errors import RolloutError, list_some
from trainer_adapters.shared import peft_internals
from trainer_adapters.shared.shards import local_shard


class FrozenBase:
    """peft unmerges by subtracting, and every such round trip moves the base. This puts a copy back.

    Copies belong to parameters, not to layers, because several layers can merge into one parameter.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._originals: dict[torch.nn.Parameter, torch.Tensor] = {}
        self._merged_layers: set[Any] = set()
        refuse_adapters_on_tied_weights(model)
        for layer in peft_internals.adapter_layers(model).values():
            peft_internals.intercept_merging(layer, self._change)

    def restore(self) -> None:
        """Undoes whatever is merged, as after a sync that failed midway."""
        layers, self._merged_layers = self._merged_layers, set()
        # Set aside, or the first of these unmerges would pass for the last.
        originals, self._originals = self._originals, {}
        try:
            for layer in filter(peft_internals.is_merged, layers):
                layer.unmerge()
        finally:
            for parameter, original in originals.items():
                local_shard(parameter).copy_(original)

    def _change(self, layer: Any, merge_or_unmerge: Callable[[], None]) -> None:
        if not peft_internals.is_merged(layer):
            for parameter in peft_internals.wrapped_parameters(layer):
                if parameter not in self._originals:
                    self._originals[parameter] = local_shard(parameter).to("cpu", copy=True)
        self._merged_layers.add(layer)
        try:
            merge_or_unmerge()
        except BaseException:
            self.restore()
            raise
        if not peft_internals.is_merged(layer):
            self._merged_layers.discard(layer)
        if not self._merged_layers:
            self.restore()


def refuse_adapters_on_tied_weights(model: torch.nn.Module) -> None:
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    tied = [
        name
        for name, layer in peft_internals.adapter_layers(model).items()
        if any(uses[parameter] > 1 for parameter in peft_internals.wrapped_parameters(layer))
    ]
    if tied:
        raise RolloutError(
            f"{list_some(tied)} has an adapter, and the model ties its embedding to its output layer. "
            "Merging would change both, so the engine would sample from another model than is trained. "
            "Take these layers out of the LoRA targets."
        )
