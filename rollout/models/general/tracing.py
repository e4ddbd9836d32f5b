"""Runs transformers' modules at their real size without their weights, to see what they do.

A product with a matrix is replaced by a cheap stand-in, so a pass of any model takes little time or memory.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from rollout.memory.torch_internals import TorchDispatchMode
from rollout.models.general import transformers_internals as internals
from rollout.models.general.attention import AttentionCall, MaskFunction, visible_keys
from rollout.ops.reference import dense_attention

TOKENS = 7  # a length that no other axis is likely to have
# Each reads a value on the host, sizes its result by one, or uploads one.
WAITING_OPS = re.compile(
    "_local_scalar_dense|is_nonzero|equal|nonzero|masked_select|bincount|lift_fresh|_?unique.*|repeat_interleave"
)
WAITING_METHODS = ("tolist", "numpy", "cpu")
FACTORIES = (torch.arange, torch.empty, torch.eye, torch.full, torch.linspace, torch.ones, torch.zeros)


class ModuleCall(NamedTuple):
    inputs: tuple[Any, ...]
    """The arguments, by position and then by name."""
    output: Any
    positional_count: int


@dataclass
class Trace:
    calls: defaultdict[str, list[ModuleCall]] = field(default_factory=lambda: defaultdict(list))
    product_inputs: list[torch.Tensor] = field(default_factory=list)
    attentions: list[AttentionCall] = field(default_factory=list)
    attention_outputs: list[torch.Tensor] = field(default_factory=list)
    masks: list[tuple[torch.Tensor, MaskFunction]] = field(default_factory=list)
    waits: set[str] = field(default_factory=set)
    """The operations that would make the host wait for a GPU."""
    widest_product: int = 0
    logits: torch.Tensor = field(init=False)


class ModelTracer:
    def __init__(self, model: Any) -> None:
        """Takes over an `empty_model`."""
        self.model = model
        stored, generator = model.state_dict(), torch.Generator().manual_seed(0)
        for name, tensor in stored.items():
            # Rows overlap, so a matrix takes only as much memory as a row and a column.
            values = torch.randn(sum(tensor.shape) + 1, generator=generator, dtype=torch.float32)
            internals.set_tensor(model, name, values.as_strided(tensor.shape, [1] * tensor.ndim))
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            if name not in stored and buffer.is_floating_point():
                internals.set_tensor(model, name, buffer.float())
        model.config.dtype = torch.float32

    def run(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor | None,
        attention: str = internals.UNMASKED,
        noise_scale: float | None = None,
        first_index: int = 0,
        records_calls: bool = False,
        records_waits: bool = False,
    ) -> Trace:
        """With a `noise_scale`, products give the same noise of that size in every pass, for any input.

        Unmasked attention looks at each token alone. A model that counts its tokens starts at `first_index`.
        """
        trace = Trace()
        stand_ins = _StandIns(trace, noise_scale, first_index)
        internals.route_attention(self.model, attention, partial(_attend, trace), partial(_make_mask, trace))
        with ExitStack() as stack:
            for name, module in self.model.named_modules():
                if records_calls:
                    _record_calls(module, trace.calls[name], stack)
                if internals.is_experts(module):
                    module.forward = partial(_experts_stand_in, trace)
                    stack.callback(delattr, module, "forward")
            given = {} if positions is None else {"position_ids": positions[None]}
            with stand_ins, _Waits(trace) if records_waits else nullcontext():
                trace.logits = self.model(input_ids=tokens[None], use_cache=False, **given).logits
        return trace


class _StandIns(TorchFunctionMode):
    def __init__(self, trace: Trace, noise_scale: float | None, first_index: int) -> None:
        self._trace, self._noise_scale, self._first_index = trace, noise_scale, first_index
        self._generator = torch.Generator().manual_seed(1)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is F.linear and len(arguments) > 1:
            return self._product(arguments[0], arguments[1][:, 0])
        if function is torch.addmm:  # GPT-2's Conv1D
            return self._product(arguments[1], arguments[2][0])
        if function.__name__ in WAITING_METHODS:
            self._trace.waits.add(function.__name__)
        if function in FACTORIES and (options or {}).get("device") is None:
            self._trace.waits.add(f"{function.__name__} on the host")
        result = function(*arguments, **(options or {}))
        if function is torch.arange and len(result) == TOKENS:
            return result + self._first_index
        return result

    def _product(self, hidden: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
        self._trace.widest_product = max(self._trace.widest_product, hidden.shape[-1])
        if self._noise_scale:
            self._trace.product_inputs.append(hidden.nan_to_num())  # noise may overflow in a deep model
            shape = (*hidden.shape[:-1], len(gains))
            return torch.randn(shape, generator=self._generator, dtype=hidden.dtype) * self._noise_scale
        columns = torch.arange(len(gains)) % hidden.shape[-1]
        return F.rms_norm(hidden, hidden.shape[-1:], eps=1e-6).index_select(-1, columns) * gains.tanh()


class _Waits(TorchDispatchMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if WAITING_OPS.fullmatch(name):
            self._trace.waits.add(name)
        elif name in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        ):
            self._trace.waits.add("an index by a mask")
        return function(*arguments, **(options or {}))


def _record_calls(module: torch.nn.Module, calls: list[ModuleCall], stack: ExitStack) -> None:
    """Tensors are copied, as the model may go on to change them in place."""
    begun: list[tuple[Any, ...]] = []

    def copied(value: Any) -> Any:
        return value.clone() if isinstance(value, torch.Tensor) else value

    def before(_: Any, arguments: Any, options: Any) -> None:
        begun.append(tuple(map(copied, (*arguments, *options.values()))))

    def after(_: Any, arguments: Any, output: Any) -> None:
        calls.append(ModuleCall(begun.pop(), copied(output), len(arguments)))

    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
    stack.enter_context(module.register_forward_hook(after))


def _make_mask(trace: Trace, *, mask_function: MaskFunction, q_length: int, **_: Any) -> torch.Tensor:
    visible = visible_keys(mask_function, torch.arange(q_length), q_length)
    mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)[None, None]
    trace.masks.append((mask, mask_function))
    return mask


def _attend(trace: Trace, *arguments: Any, **options: Any) -> tuple[torch.Tensor, None]:
    call = AttentionCall.of(*arguments, **options)
    if call.mask is None:
        value = call.value.repeat_interleave(call.query.shape[1] // call.value.shape[1], dim=1)
        output = value + call.query[..., :1].tanh()
    else:
        output = dense_attention(call.query, call.key, call.value, call.mask == 0, call.scoring)
    output = output.transpose(1, 2).contiguous()
    trace.attentions.append(replace(call, query=call.query.clone()))
    trace.attention_outputs.append(output.clone())
    return output, None


def _experts_stand_in(
    trace: Trace, hidden: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    trace.widest_product = max(trace.widest_product, hidden.shape[-1] * choices.shape[-1])
    return hidden * (shares * choices.cos()).sum(-1, keepdim=True)


def agree(found: Any, expected: torch.Tensor, tolerance: float = 1e-4) -> bool:
    """In fp32, relative to the largest value of each row. Only the order of the elements counts."""
    if not isinstance(found, torch.Tensor) or found.numel() != expected.numel():
        return False
    found = found.reshape(expected.shape)
    if torch.equal(found, expected):
        return True
    errors = (found - expected).abs()
    return bool((errors <= tolerance * expected.abs().amax(-1, keepdim=True)).all())
