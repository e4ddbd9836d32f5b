"""Finds the modules that compute just what one of our kernels does.

Names only suggest a candidate. It is taken if it gives the reference op's results, on inputs small and large.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.func import functional_call

from rollout.models.description import layer_types_of
from rollout.models.general import transformers_internals as internals
from rollout.models.general.tracing import ModelTracer, Trace, agree
from rollout.models.interface import Heads
from rollout.models.rotary import Rotation, rotation_of
from rollout.ops.backend import HeadNorms, Matrix, Routing, TokenPositions
from rollout.ops.reference import ReferenceOps

NO_ROTATION = Rotation((0.0,), 1.0)
NOISE_SCALES = (1.0, 1e4)  # the second shows a clamp
MLP_INPUTS = (("gate_proj", "up_proj"), ("gate_up_proj",))
ATTENTION_INPUTS = (("q_proj", "k_proj", "v_proj"), ("qkv_proj",))
HEAD_NORMS = ("q_norm", "k_norm")
REFERENCE = ReferenceOps()


class Norm(NamedTuple):
    eps: float
    offset: float


class Mlp(NamedTuple):
    inputs: tuple[str, ...]
    gelu: bool


class Attention(NamedTuple):
    inputs: tuple[str, ...]
    norm: Norm | None
    rotation: Rotation


@dataclass
class Replacements:
    """By the module's name."""

    norms: dict[str, Norm] = field(default_factory=dict)
    mlps: dict[str, Mlp] = field(default_factory=dict)
    attentions: dict[str, Attention] = field(default_factory=dict)
    experts: set[str] = field(default_factory=set)

    def stacks(self) -> list[list[str]]:
        """The linear layers whose weights must lie together, to make one product."""
        blocks: dict[str, Mlp | Attention] = {**self.mlps, **self.attentions}
        return [[f"{name}.{part}" for part in block.inputs] for name, block in blocks.items()]


def find_replacements(
    tracer: ModelTracer, config: Any, tokens: torch.Tensor, positions: torch.Tensor, heads: Heads
) -> Replacements:
    traces = [
        tracer.run(tokens, positions, noise_scale=noise_scale, records_calls=True)
        for noise_scale in NOISE_SCALES
    ]
    modules, found = dict(tracer.model.named_modules()), Replacements()
    for name, module in modules.items():
        if internals.is_experts(module) and _are_gated_experts(module):
            found.experts.add(name)
        elif norm := _as_norm(name, module, traces[0]):
            found.norms[name] = norm
    rotations = _rotations(config)
    for name, module in modules.items():
        if inputs := _stackable(module, MLP_INPUTS, "down_proj"):
            for mlp in (Mlp(inputs, gelu=False), Mlp(inputs, gelu=True)):
                if all(_is_mlp(name, mlp, trace) for trace in traces):
                    found.mlps[name] = mlp
        if inputs := _stackable(module, ATTENTION_INPUTS, "o_proj"):
            norm, key_norm = (found.norms.get(f"{name}.{part}") for part in HEAD_NORMS)
            for rotation in rotations if norm == key_norm else ():
                attention = Attention(inputs, norm, rotation)
                if all(_is_attention(name, module, attention, trace, positions, heads) for trace in traces):
                    found.attentions[name] = attention
                    break
    return found


def _rotations(config: Any) -> list[Rotation]:
    rotations = {NO_ROTATION}
    for layer_type in set(layer_types_of(config)):
        # Configs write them in many ways. One that we cannot read is left to the model's own modules.
        with contextlib.suppress(Exception):
            rotations.add(rotation_of(config, layer_type))
    return sorted(rotations)


def _as_norm(name: str, module: Any, trace: Trace) -> Norm | None:
    eps, calls = getattr(module, "variance_epsilon", getattr(module, "eps", None)), trace.calls[name]
    if not isinstance(eps, float) or list(module.state_dict()) != ["weight"] or module.weight.ndim != 1:
        return None
    if not calls or any(len(call.inputs) != 1 or call.positional_count != 1 for call in calls):
        return None
    if any(call.inputs[0].shape[-1:] != module.weight.shape for call in calls):
        return None
    sample = calls[0].inputs[0]
    samples = [sample / sample.std() * size for size in (eps**0.5, 1e4)]
    for norm in (Norm(eps, 0.0), Norm(eps, 1.0)):
        if all(agree(module(sample), REFERENCE.rms_norm(sample, module.weight, *norm)) for sample in samples):
            return norm
    return None


def _are_gated_experts(module: Any) -> bool:
    """Tried with small matrices in place of its own."""
    if set(module.state_dict()) != {"gate_up_proj", "down_proj"} or module.is_transposed:
        return False
    count, generator = len(module.down_proj), torch.Generator().manual_seed(0)
    gate_and_up, down, hidden, scores = (
        torch.randn(shape, generator=generator, dtype=torch.float32)
        for shape in ((count, 16, 12), (count, 12, 8), (3, 12), (3, count))
    )
    shares, choices = scores.softmax(-1).topk(min(2, count))
    weights, routing = {"gate_up_proj": gate_and_up, "down_proj": down}, Routing(shares.shape[1], False, 0)
    try:
        return all(
            agree(
                functional_call(module, weights, (hidden * size, choices, shares)),
                REFERENCE.experts(hidden * size, scores, routing, Matrix(gate_and_up), Matrix(down)),
            )
            for size in NOISE_SCALES
        )
    except RuntimeError:  # its code holds the sizes of its own matrices
        return False


def _stackable(module: Any, choices: tuple[tuple[str, ...], ...], output: str) -> tuple[str, ...] | None:
    for inputs in choices:
        layers: list[Any] = [getattr(module, part, None) for part in (*inputs, output)]
        if all(type(layer) is torch.nn.Linear for layer in layers):
            return inputs if len({layer.bias is None for layer in layers[:-1]}) == 1 else None
    return None


def _between_products(
    name: str, inputs: tuple[str, ...], output: str, trace: Trace
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """What the first products gave and what the last one took, if the block begins and ends with them."""
    calls = [trace.calls[name], *(trace.calls[f"{name}.{part}"] for part in (*inputs, output))]
    if any(len(of_module) != 1 for of_module in calls):
        return None
    block, *firsts, last = (of_module[0] for of_module in calls)
    result = block.output[0] if isinstance(block.output, tuple) else block.output
    if not all(agree(block.inputs[0], first.inputs[0], 0) for first in firsts):
        return None
    if not agree(result, last.output, 0) or result.shape[:-1] != block.inputs[0].shape[:-1]:
        return None
    return torch.cat([first.output for first in firsts], dim=-1).flatten(0, -2), last.inputs[0]


def _is_mlp(name: str, mlp: Mlp, trace: Trace) -> bool:
    if not (between := _between_products(name, mlp.inputs, "down_proj", trace)):
        return False
    [call], (product, inner) = trace.calls[name], between
    if len(call.inputs) != 1 or call.positional_count != 1 or not torch.is_tensor(call.output):
        return False
    gate, up = product.chunk(2, dim=-1)
    opening = torch.nn.functional.gelu(gate, approximate="tanh") if mlp.gelu else gate * gate.sigmoid()
    return agree(inner, opening * up, 1e-5)


def _is_attention(
    name: str, module: Any, attention: Attention, trace: Trace, positions: torch.Tensor, heads: Heads
) -> bool:
    numbers = [number for number, call in enumerate(trace.attentions) if call.module is module]
    between = _between_products(name, attention.inputs, "o_proj", trace)
    if len(numbers) != 1 or not between or attention.rotation.dimensions > heads.size:
        return False
    [block], call, (qkv, attended) = trace.calls[name], trace.attentions[numbers[0]], between
    if not isinstance(block.output, tuple) or block.output[1:] != (None,):
        return False
    if any(isinstance(given, Mapping) for given in block.inputs):  # through which layers may share their KV
        return False
    if call.scoring.sinks is not None and call.scoring.sinks is not getattr(module, "sinks", None):
        return False
    if qkv.shape[1] != (heads.query + 2 * heads.kv) * heads.size:
        return False
    norms = None
    if attention.norm:
        norms = HeadNorms(module.q_norm.weight, module.k_norm.weight, *attention.norm)
        if norms.query.shape != (heads.size,) or norms.key.shape != (heads.size,):
            return False
    rows = torch.arange(len(positions))
    kv = qkv.new_empty(2, len(rows), 1, heads.kv, heads.size)
    token_positions = TokenPositions(rows, rows, attention.rotation.table_at(positions))
    query = REFERENCE.rotate_and_store(qkv, norms, token_positions, kv)
    pairs = zip((call.query, call.key, call.value), (query, kv[0], kv[1]), strict=True)
    return agree(attended, trace.attention_outputs[numbers[0]], 0) and all(
        agree(found.transpose(1, 2), expected) for found, expected in pairs
    )
