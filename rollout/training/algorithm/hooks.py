"""Finds the loss and the advantage that the config names, and checks what a user's returns."""

import inspect
import pickle
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial
from numbers import Real
from typing import Any

import torch

from rollout.config import AlgorithmConfig
from rollout.errors import RolloutError, list_some
from rollout.training.algorithm.advantages import ADVANTAGES
from rollout.training.algorithm.inputs import AdvantageInputs, LossInputs
from rollout.training.algorithm.losses import CROSS_ENTROPY, LOSSES
from rollout.user_code import Parameters, UserCode, describe, find_code, place_of

BUILT_IN = {"loss": LOSSES, "advantage": ADVANTAGES}
HookSource = str | UserCode | bytes
"""A setting, a user's file as it was read on the driver, or a pickled function."""
Results = tuple[torch.Tensor, dict[str, torch.Tensor]]
"""The values, and metrics under the names that they are logged by. All have one entry for each input."""


def find_hook_code(kind: str, setting: str) -> UserCode | None:
    names = [*BUILT_IN[kind], CROSS_ENTROPY] if kind == "loss" else BUILT_IN[kind]
    if setting in names:
        return None
    return find_code(
        kind, setting, f"algorithm.{kind} must be one of {', '.join(names)}, or FILE.py:FUNCTION"
    )


class Hook:
    def __init__(self, kind: str, config: AlgorithmConfig, source: HookSource | None = None) -> None:
        """`kind` is loss or advantage. Without a source, it is the one that the config names."""
        source = source or getattr(config, kind)
        source = (isinstance(source, str) and find_hook_code(kind, source)) or source
        self._function: Callable[..., Any]
        if isinstance(source, bytes):
            self._function = pickle.loads(source)
            self.name = getattr(self._function, "__name__", "function")
        elif isinstance(source, UserCode):
            self._function, self.name = source.load(), source.setting
        else:
            self._function, self.name = BUILT_IN[kind][source], source
        self.is_built_in = isinstance(source, str)
        self.title = f"The {kind} {self.name}" + (
            "" if self.is_built_in else f" ({place_of(self._function)})"
        )
        self._metric_prefix = "train/" if self.is_built_in else f"{kind}/"
        self._unit = "token" if kind == "loss" else "sample"
        parameters = Parameters.of(partial(self._function, None))  # those after the inputs
        self.option_names = list(parameters.names)
        self.options = parameters.select(config.options)
        signature = inspect.signature(self._function)
        try:
            signature.bind(None, **self.options)
        except TypeError as error:
            raise RolloutError(
                f"{self.title} takes {signature}: {error}. It is called with one "
                f"rollout.{kind.title()}Inputs, and then with algorithm.options as keywords."
            ) from None

    def __call__(self, inputs: AdvantageInputs | LossInputs) -> Results:
        like = inputs.logprobs if isinstance(inputs, LossInputs) else inputs.rewards
        if self.is_built_in:  # the checks would make the host wait for the GPU
            values, metrics = with_metrics(self._function(inputs, **self.options))
        else:
            values, metrics = self._checked_call(_own_copy(inputs), len(like))
        return values.to(like), {
            self._metric_prefix + name: torch.as_tensor(value).detach().reshape(-1).expand_as(like)
            for name, value in metrics.items()
        }

    def _checked_call(self, inputs: AdvantageInputs | LossInputs, count: int) -> tuple[torch.Tensor, Any]:
        try:
            values, metrics = with_metrics(self._function(inputs, **self.options))
        except (Exception, SystemExit) as error:
            raise RolloutError(f"{self.title} raised {describe(error)}.") from None
        if not isinstance(values, torch.Tensor) or values.shape != (count,):
            raise RolloutError(
                f"{self.title} returned {_sketch(values)}. It must return a tensor with one value for each "
                f"{self._unit}, here of shape [{count}], or that and a dict of metrics."
            )
        if wrong := int((~values.float().isfinite()).sum()):
            raise RolloutError(f"{self.title} returned NaN or infinity for {wrong} of {count} {self._unit}s.")
        for name, value in metrics.items():
            fits = isinstance(value, torch.Tensor) and (value.numel() == 1 or value.shape == (count,))
            if not isinstance(name, str) or not (fits or isinstance(value, Real)):
                raise RolloutError(
                    f"{self.title} returned {_sketch(value)} as its metric {name!r}. A metric is named by "
                    f"text, and is one number, or a tensor with one for each {self._unit}."
                )
        if isinstance(inputs, LossInputs) and torch.is_grad_enabled():
            self._require_gradient(values, inputs)
        return values, metrics

    def _require_gradient(self, losses: torch.Tensor, inputs: LossInputs) -> None:
        """Here it can still be blamed on the loss. After the backward pass it could be the model's."""
        sources = inputs.logprobs, inputs.entropies
        try:
            gradients = torch.autograd.grad(losses.sum(), sources, retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            reason = str(error) if losses.requires_grad else "it must depend on logprobs or entropies"
            raise RolloutError(f"{self.title} has no gradient: {reason.partition('. ')[0]}.") from None
        if all(gradient is None for gradient in gradients):
            raise RolloutError(f"{self.title} has no gradient: it must depend on logprobs or entropies.")
        if not all(gradient is None or gradient.isfinite().all() for gradient in gradients):
            raise RolloutError(
                f"{self.title} is finite, but its gradient is not. A root, logarithm or division at 0 "
                "does that, even in the branch of torch.where that is not taken."
            )


def require_options_taken(config: AlgorithmConfig, loss: Hook, advantage: Hook) -> None:
    if unused := config.options.keys() - loss.options.keys() - advantage.options.keys():
        raise RolloutError(
            f"algorithm.options has {list_some(sorted(map(str, unused)))}, which neither the loss "
            f"{config.loss} nor the advantage {config.advantage} takes as a keyword. "
            f"They take: {list_some(loss.option_names + advantage.option_names, 20) or 'none'}."
        )


def with_metrics(result: Any) -> tuple[Any, Mapping[str, Any]]:
    has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    return result if has_metrics else (result, {})


def _own_copy(inputs: AdvantageInputs | LossInputs) -> AdvantageInputs | LossInputs:
    """A change in place must not reach the next epoch, or the guard."""
    given = {field.name: getattr(inputs, field.name) for field in fields(inputs)}
    copies: dict[str, Any] = {name: value.clone() for name, value in given.items() if torch.is_tensor(value)}
    return replace(inputs, **copies)


def _sketch(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if torch.is_tensor(value) else reprlib.repr(value)
