"""Finds out what a model of transformers computes, and refuses one that the general path would get wrong."""

import re
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from rollout.errors import RolloutError, list_some
from rollout.models.general import transformers_internals as internals
from rollout.models.general.attention import window_of
from rollout.models.general.head import Head, find_head
from rollout.models.general.replacements import Replacements, find_replacements
from rollout.models.general.tracing import TOKENS, ModelTracer, Trace, agree
from rollout.models.interface import AttentionLayer, Heads
from rollout.models.rotary import longest_context, longest_fixed_rotation

NEEDED_SETTINGS = ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings")
RECURRENT_LAYERS = re.compile("linear|mamba|conv|recurrent|hybrid")
SPARSE_LAYERS = re.compile("index|sparse|compress")  # which may choose among the keys only in a long sequence
FAR_INDEX = 1_000_003
MOST_REMEMBERED = 8


class Stored(NamedTuple):
    """A tensor that a checkpoint holds."""

    shape: tuple[int, ...]
    is_buffer: bool
    in_fp32: bool


@dataclass(frozen=True)
class ModelAnalysis:
    tensors: dict[str, Stored]
    tied: dict[str, str]
    attention_layers: list[AttentionLayer]
    """One for each call to the attention interface, in order. The scale is always given."""
    heads: Heads
    """The most, and the largest, of any layer."""
    head: Head
    widest_product: int
    """The most values that a token gives a product, counting each of its experts."""
    replacements: Replacements
    waits: tuple[str, ...]
    """What in a forward pass makes the host wait for the device, so that no graph can hold it."""
    linear_layers: dict[str, bool]
    """The plain ones but the head, each with whether its weight has a row for each input, as GPT-2's."""


_remembered: dict[tuple[type, str], ModelAnalysis] = {}


def analysis_of(config: Any) -> ModelAnalysis:
    key = type(config), config.to_json_string(use_diff=False)
    if key not in _remembered:
        if len(_remembered) >= MOST_REMEMBERED:
            _remembered.clear()
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                _remembered[key] = _examine(config)
        except Exception as error:  # a model's own code may raise anything
            is_ours = isinstance(error, RolloutError)
            reason = error if is_ours else f"a trial pass raised {type(error).__name__}: {error}"
            raise RolloutError(
                f"Unsupported architecture {config.model_type!r} on the general path: {reason}."
            ) from error
    return _remembered[key]


def _examine(config: Any) -> ModelAnalysis:
    _require_attention_only(config)
    # Built in bf16, to see which buffers stay in fp32.
    model = internals.empty_model(config, torch.bfloat16)
    tensors, tied = _stored_tensors(model)
    with torch.device("cpu"):
        tracer = ModelTracer(model)
        buffers = dict(model.named_buffers())
        tokens = (torch.arange(TOKENS) * 7 + 5) % config.vocab_size
        masked = tracer.run(tokens, torch.arange(TOKENS), internals.MASKED, noise_scale=4)
        layers, heads = _attention_layers(masked, longest_context(config)), _heads(masked)
        _require_same_as_eager(masked, tracer.run(tokens, None, internals.EAGER, noise_scale=4))
        head = find_head(tracer)
        last = min(longest_context(config), longest_fixed_rotation(config)) - 1
        positions = torch.arange(TOKENS) * last // (TOKENS - 1)
        waits = _require_separate_tokens(tracer, tokens, positions)
        _require_no_state(model, buffers)
        replacements = find_replacements(tracer, config, tokens, positions, heads)
    for name, module in model.named_modules():
        if internals.is_experts(module) and name not in replacements.experts:
            waits.add(f"the loop over experts in {type(module).__name__}")
    linear = {
        name: type(module) is not torch.nn.Linear
        for name, module in model.named_modules()
        if internals.is_plain_linear(module) and name != head.module
    }
    return ModelAnalysis(
        tensors, tied, layers, heads, head, masked.widest_product, replacements, tuple(sorted(waits)), linear
    )


def _require_attention_only(config: Any) -> None:
    """Before the model is built, as recurrent layers may fetch kernels from the hub when they are."""
    model_class = internals.causal_lm_class(config)
    if model_class is None:
        raise RolloutError("transformers has no causal language model of this type")
    if not internals.uses_attention_interface(model_class):
        raise RolloutError("it does not use transformers' attention interface")
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if recurrent := sorted({kind for kind in kinds if RECURRENT_LAYERS.search(kind)}):
        raise RolloutError(f"it has recurrent or convolutional layers ({list_some(recurrent)})")
    if sparse := sorted({kind for kind in kinds if SPARSE_LAYERS.search(kind)}):
        raise RolloutError(f"it has layers of sparse attention ({list_some(sparse)})")
    for name in NEEDED_SETTINGS:
        if not isinstance(getattr(config, name, None), int):
            raise RolloutError(f"its config has no {name}")


def _stored_tensors(model: Any) -> tuple[dict[str, Stored], dict[str, str]]:
    tensors, tied, first_names = {}, {}, dict[int, str]()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not tensor.is_floating_point():
            raise RolloutError(f"its weights include integers ({name})")
        if first_names.setdefault(id(tensor), name) != name:
            tied[name] = first_names[id(tensor)]
            continue
        is_buffer = not isinstance(tensor, torch.nn.Parameter)
        in_fp32 = is_buffer and (tensor.dtype == torch.float32 or internals.is_kept_in_fp32(model, name))
        tensors[name] = Stored(tuple(tensor.shape), is_buffer, in_fp32)
    return tensors, tied


def _attention_layers(masked: Trace, context: int) -> list[AttentionLayer]:
    if not masked.attentions:
        raise RolloutError("it does not call transformers' attention interface")
    mask_functions = {_place_of(mask): mask_function for mask, mask_function in masked.masks}
    window_by = cache(partial(window_of, context=context))
    layers = []
    for call in masked.attentions:
        if call.mask is None:
            raise RolloutError("its attention has no causal mask")
        if _place_of(call.mask) not in mask_functions:
            raise RolloutError("it makes or changes its attention masks itself")
        scale, soft_cap, sinks = call.scoring
        window = window_by(mask_functions[_place_of(call.mask)])
        layers.append(AttentionLayer(window, scale, soft_cap, sinks is not None))
    return layers


def _place_of(mask: torch.Tensor) -> tuple[object, ...]:
    """A model may pass on a view of the whole of a mask."""
    return mask.data_ptr(), mask.shape, mask.stride()


def _heads(trace: Trace) -> Heads:
    calls = trace.attentions
    queries, kv_counts = {call.query.shape[1] for call in calls}, {call.key.shape[1] for call in calls}
    if len(queries) > 1 or any(max(kv_counts) % count for count in kv_counts):
        raise RolloutError("its layers differ in their numbers of attention heads")
    if any(call.key.shape[:3] != call.value.shape[:3] or call.key.shape[2] != TOKENS for call in calls):
        raise RolloutError("its attention does not have one key and one value for each token")
    size = max(part.shape[3] for call in calls for part in (call.key, call.value))
    return Heads(queries.pop(), max(kv_counts), size)


def _require_same_as_eager(masked: Trace, eager: Trace) -> None:
    ours, theirs = masked.product_inputs, eager.product_inputs
    if len(ours) != len(theirs) or not all(
        agree(found, expected, 1e-3) for found, expected in zip(ours, theirs, strict=True)
    ):
        raise RolloutError("its attention, or its numbering of positions, is not the standard one")


def _require_separate_tokens(tracer: ModelTracer, tokens: torch.Tensor, positions: torch.Tensor) -> set[str]:
    """The tokens of many sequences share a row, so only attention may look from one to another.

    Returns what made the host wait.
    """
    row = tracer.run(tokens, positions, records_waits=True)
    if any(call.mask is not None for call in row.attentions):
        raise RolloutError("it makes or changes its attention masks itself")
    order, one = torch.arange(TOKENS) * 3 % TOKENS, torch.tensor([2])
    try:
        shuffled = tracer.run(tokens[order], positions[order], first_index=FAR_INDEX)
    except IndexError as error:
        raise RolloutError(
            "it numbers its tokens by their place in the batch, not by position_ids"
        ) from error
    alone = tracer.run(tokens[one], positions[one], records_waits=True)  # some models have a path for this
    for other, chosen in ((shuffled, order), (alone, one)):
        pairs = zip(_by_token(other), _by_token(row), strict=True)
        if not all(agree(found, expected[chosen], 1e-3) for found, expected in pairs):
            raise RolloutError(
                "outside attention, a token's result depends on its neighbours or on its place in the batch"
            )
    return row.waits | alone.waits


def _by_token(trace: Trace) -> list[torch.Tensor]:
    parts = [part for call in trace.attentions for part in (call.query, call.key, call.value)]
    return [trace.logits[0], *(part[0].transpose(0, 1).flatten(1) for part in parts)]


def _require_no_state(model: Any, buffers: dict[str, torch.Tensor]) -> None:
    """Such tensors would have no wake policy."""
    names = [name for name, buffer in model.named_buffers() if buffer is not buffers.get(name)]
    for prefix, module in model.named_modules():
        names += [f"{prefix}.{name}" for name, value in vars(module).items() if torch.is_tensor(value)]
    if names:
        raise RolloutError(f"it keeps tensors from one pass to the next ({list_some(names, 2)})")
