"""`TokenSequence`: what a trainer learns from."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from rollout.chat.targets import tokenize_messages
from rollout.errors import RolloutError, require_number
from rollout.types import MIN_TEMPERATURE, Sample

TARGET_COLUMNS = {
    "advantages": np.float32,
    "weights": np.float32,
    "logprobs": np.float32,
    "weight_versions": np.int64,
    "old_logprobs": np.float32,
    "reference_logprobs": np.float32,
    "teacher_logprobs": np.float32,
    "old_values": np.float32,
    "returns": np.float32,
}


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """Token ids, of which some are targets.

    Each of `TARGET_COLUMNS` may be one number, one for each target, or one for each token. It is kept
    as a read-only array with one for each target.
    """

    token_ids: Any
    loss_mask: Any
    """True where the token is a target. The first token cannot be one, as nothing predicts it."""
    _: KW_ONLY
    advantages: Any = None
    weights: Any = None
    """Each target's loss is multiplied by its weight and summed, and not averaged."""
    logprobs: Any = None
    """The sampler's."""
    weight_versions: Any = None
    """Of the weights that drew each target."""
    temperature: float | None = None
    """That of its log-probs. None is `sampling.temperature`."""
    experts: np.ndarray | None = None
    """For routing replay, the sampler's: [all tokens but the last, layers with experts, chosen]."""
    old_logprobs: Any = None
    """The policy's, before the first of several updates on this sequence."""
    reference_logprobs: Any = None
    teacher_logprobs: Any = None
    old_values: Any = None
    returns: Any = None
    """Both are for the critic's loss."""
    origin: str = ""
    """Where it came from, for messages."""

    def __post_init__(self) -> None:
        token_ids = self._keep("token_ids", self._read("token_ids", "iu"), np.int64)
        loss_mask = self._read("loss_mask", "biuf")
        if token_ids.ndim != 1 or loss_mask.shape != token_ids.shape:
            raise self._refusal(
                f"token_ids and loss_mask must be flat and equally long, not of shapes "
                f"{list(token_ids.shape)} and {list(loss_mask.shape)}"
            )
        if loss_mask.dtype != bool and not np.isin(loss_mask, (0, 1)).all():
            raise self._refusal("loss_mask must hold only true and false. Give other numbers as weights")
        loss_mask = self._keep("loss_mask", loss_mask, np.bool_)
        if len(loss_mask) and loss_mask[0]:
            raise self._refusal("loss_mask[0] must be false, as nothing predicts the first token")
        for name, dtype in TARGET_COLUMNS.items():
            if getattr(self, name) is not None:
                self._keep(name, self._of_targets(name), dtype)
        for name in ("advantages", "weights", "logprobs"):
            if (values := getattr(self, name)) is not None and not np.isfinite(values).all():
                raise self._refusal(f"{name} must be finite in float32")
        if self.temperature is not None:
            require_number("A TokenSequence's temperature", self.temperature, MIN_TEMPERATURE, 1e6)

    @classmethod
    def from_sample(cls, prompt_ids: Sequence[int], sample: Sample, **fields: Any) -> Self:
        """The sample's tokens are the targets. `fields` are any others, such as `advantages`."""
        recorded = {
            name: getattr(sample, name) for name in ("logprobs", "weight_versions", "temperature", "experts")
        }
        token_ids = [*prompt_ids, *sample.token_ids]
        return cls(token_ids, np.arange(len(token_ids)) >= len(prompt_ids), **recorded | fields)

    @classmethod
    def from_messages(
        cls,
        messages: Sequence[Mapping[str, Any]],
        tokenizer: Any,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        last_turn_only: bool = False,
        chat_template_options: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Self:
        """The targets are the assistant's turns with their end marks, but not those with a `weight` of 0."""
        tokens = tokenize_messages(messages, tokenizer, tools, chat_template_options or {}, last_turn_only)
        return cls(*tokens, **{"temperature": 1.0, **fields})

    @cached_property
    def target_places(self) -> np.ndarray:
        return np.flatnonzero(self.loss_mask)

    @property
    def target_count(self) -> int:
        return len(self.target_places)

    @property
    def prompt_ids(self) -> np.ndarray:
        """All that comes before the first target."""
        return self.token_ids[: self.target_places[0]] if self.target_count else self.token_ids

    @property
    def input_length(self) -> int:
        """How many tokens a forward pass reads: all before the last target."""
        return int(self.target_places[-1]) if self.target_count else 0

    def _of_targets(self, name: str) -> np.ndarray:
        values = self._read(name, "iu" if name == "weight_versions" else "biuf")
        if values.ndim == 0:
            return np.full(self.target_count, values)
        if values.shape == (self.target_count,):
            return values
        if values.shape == self.token_ids.shape:
            return values[self.loss_mask]
        raise self._refusal(
            f"{name} has the shape {list(values.shape)}. Give one number, one for each of the "
            f"{self.target_count} targets, or one for each of the {len(self.token_ids)} tokens"
        )

    def _read(self, name: str, kinds: str) -> np.ndarray:
        given = getattr(self, name)
        try:
            # By way of a list, a tensor may be on any device, in any dtype, and part of a graph.
            values = np.asarray(given.tolist() if hasattr(given, "requires_grad") else given)
        except (RuntimeError, TypeError, ValueError) as error:
            raise self._refusal(f"{name} is no array of numbers ({error})") from None
        if values.size and values.dtype.kind not in kinds:
            wanted = "integers" if kinds == "iu" else "numbers"
            raise self._refusal(f"{name} must hold {wanted}, not {values.dtype}")
        return values

    def _keep(self, name: str, values: ArrayLike, dtype: type) -> np.ndarray:
        """A copy, so that it still holds what was checked when it is trained on."""
        with np.errstate(over="ignore"):
            kept: np.ndarray = np.array(values, dtype)
        kept.flags.writeable = False
        object.__setattr__(self, name, kept)
        return kept

    def _refusal(self, problem: str) -> RolloutError:
        return RolloutError(f"In the TokenSequence{self.origin and ' of '}{self.origin}, {problem}.")
