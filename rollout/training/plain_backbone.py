"""Any supported model's hidden states, from transformers' own layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from rollout.models.general import transformers_internals as internals
from rollout.models.interface import ImageInputs
from rollout.training.attention import packed_attention
from rollout.training.delta_net import KernelSequences, Sequences, TorchSequences, packed_delta_net
from rollout.training.delta_rule import fla_is_sound
from rollout.training.micro_batches import MicroBatch
from rollout.training.routing import route_as_recorded, routers_of
from rollout.training.structure import Structure

Forward = Callable[..., Any]


@dataclass
class _Pass:
    """What the modules inside a layer need to know, and transformers would not hand on to them."""

    batch: MicroBatch
    sequences: Sequences | None
    images: ImageInputs | None
    attentions_done: int = 0


class PlainBackbone:
    """It takes over the model's attention, and runs the model up to its head."""

    def __init__(
        self, model: Any, structure: Structure, device: torch.device, dtype: torch.dtype, replays: bool
    ) -> None:
        self._model = model
        self._analysis = structure.analysis
        self._pass: _Pass
        self._hidden: list[torch.Tensor] = []
        internals.route_attention(model, internals.UNMASKED, self._attend)
        model.get_submodule(structure.head.module).forward = self._keep_hidden
        if getattr(model.config, "output_router_logits", False):
            model.config.output_router_logits = False  # they are for a loss that is not used
        for number, layer in enumerate(structure.layers):
            layer.forward = self._recomputable(layer.forward, number)
        self._delta_nets: list[Any] = [
            layer.linear_attn for layer in structure.layers if hasattr(layer, "linear_attn")
        ]
        for block in self._delta_nets:
            block.forward = self._restarting(block)
        self._uses_fla = bool(self._delta_nets) and fla_is_sound(device.type, dtype)
        if replays:
            for number, router in enumerate(routers_of(model)):
                router.forward = self._replaying(router, number)
        if _has_kernels(device):
            from rollout.training.module_kernels import use_kernels  # a CPU install has no Triton

            use_kernels(model, structure)

    def __call__(self, batch: MicroBatch, images: ImageInputs | None) -> torch.Tensor:
        sequences: Sequences | None = None
        if self._uses_fla:
            sequences = KernelSequences(batch.packing)
        elif self._delta_nets:
            sequences = TorchSequences(batch.packing, self._delta_nets[0].conv_kernel_size)
        self._pass = _Pass(batch, sequences, images)
        try:
            self._model(input_ids=batch.input_ids[None], position_ids=batch.positions[None], use_cache=False)
            [hidden] = self._hidden
        finally:
            self._hidden.clear()
            self._pass = replace(self._pass, images=None)
        return hidden.squeeze(0).index_select(0, batch.predicting)

    def take_images(self, layers: torch.nn.ModuleList) -> None:
        """The text model then does with them what its whole model would."""
        self._model.get_input_embeddings().register_forward_hook(self._spliced)
        if rotation := getattr(self._model.base_model, "rotary_emb", None):
            rotation.register_forward_hook(self._turned_by_axes)
        for number, layer in enumerate(layers):
            layer.register_forward_hook(partial(self._after_layer, number))

    def _spliced(self, _module: Any, _inputs: Any, embedded: torch.Tensor) -> torch.Tensor:
        return self._pass.images.spliced(embedded) if self._pass.images else embedded

    def _turned_by_axes(self, _module: Any, _inputs: Any, cos_and_sin: Any) -> Any:
        if not self._pass.images or (table := self._pass.images.rotary_table) is None:
            return cos_and_sin
        return tuple(half.repeat(1, 2)[None].to(cos_and_sin[0].dtype) for half in table.chunk(2, dim=1))

    def _after_layer(self, number: int, _module: Any, _inputs: Any, hidden: Any) -> Any:
        return self._pass.images.after_layer(number, hidden) if self._pass.images else hidden

    def _keep_hidden(self, hidden: torch.Tensor) -> torch.Tensor:
        """The model is left no logits to work on, as they are made in slices, and only for targets."""
        self._hidden.append(hidden)
        return hidden.new_empty(*hidden.shape[:-1], 0)

    def _attend(self, *arguments: Any, **options: Any) -> tuple[torch.Tensor, None]:
        if self._analysis:  # the mask decides, as in the engine, and some models give their window only there
            options["sliding_window"] = self._analysis.attention_layers[self._pass.attentions_done].window
            self._pass.attentions_done += 1
        batch = self._pass.batch
        spans = batch.images.spans if batch.images else ()
        return packed_attention(*arguments, packing=batch.packing, spans=spans, **options)

    def _recomputable(self, forward: Forward, number: int) -> Forward:
        def run_from(start: _Pass, *arguments: Any, **options: Any) -> Any:
            self._pass = replace(start)  # the pass has gone on by the time that the layer is recomputed
            return forward(*arguments, **options)

        def run(*arguments: Any, **options: Any) -> Any:
            if number < self._pass.batch.recomputed_layers and torch.is_grad_enabled():
                return checkpoint(run_from, self._pass, *arguments, use_reentrant=False, **options)
            return forward(*arguments, **options)

        return run

    def _restarting(self, block: Any) -> Forward:
        def run(hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
            assert self._pass.sequences is not None
            return packed_delta_net(block, hidden_states.squeeze(0), self._pass.sequences)[None]

        return run

    def _replaying(self, router: Any, number: int) -> Forward:
        route_freely = router.forward

        def run(hidden: torch.Tensor) -> Any:
            replay = self._pass.batch.replay
            return (
                route_freely(hidden) if replay is None else route_as_recorded(router, hidden, replay, number)
            )

        return run


def _has_kernels(device: torch.device) -> bool:
    return device.type == "cuda"
