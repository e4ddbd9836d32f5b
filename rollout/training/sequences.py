"""`TokenSequence`: what a trainer learns from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from rollout.chat.targets import tokenize_messages
from rollout.errors import RolloutError, require_integer, require_number
from rollout.images.layout import ImageLayout
from rollout.types import MIN_TEMPERATURE, Filters, Sample, stored_images

TARGET_COLUMNS = {
    "advantages": np.float32,
    "weights": np.float32,
    "logprobs": np.float32,
    "weight_versions": np.int64,
    "call_numbers": np.int64,
    "old_logprobs": np.float32,
    "reference_logprobs": np.float32,
    "teacher_logprobs": np.float32,
    "old_values": np.float32,
    "returns": np.float32,
}
_DTYPES = {"token_ids": np.int64, "loss_mask": np.bool_, **TARGET_COLUMNS}
_DERIVED = ("target_places", "content_keys")
SAMPLERS_FIELDS = ("logprobs", "weight_versions", "temperature", "filters", "experts", "images")
FINITE_COLUMNS = ("advantages", "weights", "logprobs", "returns")
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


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
    episode: int | None = None
    """Sequences of one `forward_backward` that have the same number here count as one sample."""
    multiplicity: float = 1
    """It counts so many times in the loss, its average and its metrics."""
    call_numbers: Any = None
    """Which of its episode's calls drew each target. The critic's advantages follow their order."""
    temperature: float | None = None
    """That of its log-probs. None is `sampling.temperature`."""
    filters: Filters | None = None
    """The sampler's, as `SamplingParams.filters` gives them. None is those of the `sampling` settings."""
    experts: np.ndarray | None = None
    """For routing replay, the sampler's: [all tokens but the last, layers with experts, chosen]."""
    images: Sequence[Any] = ()
    """Those whose placeholders are among the ids, in that order. They are given as a `Prompt`'s are."""
    image_layout: ImageLayout | None = None
    """Set by the policy, for its trainers."""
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
        token_ids = self._keep("token_ids", self._read("token_ids", self.token_ids, "iu"))
        loss_mask = self._read("loss_mask", self.loss_mask, "biuf")
        if token_ids.ndim != 1 or loss_mask.shape != token_ids.shape:
            raise self._refusal(
                f"token_ids and loss_mask must be flat and equally long, not of shapes "
                f"{list(token_ids.shape)} and {list(loss_mask.shape)}"
            )
        if loss_mask.dtype != bool and not np.isin(loss_mask, (0, 1)).all():
            raise self._refusal("loss_mask must hold only true and false. Give other numbers as weights")
        loss_mask = self._keep("loss_mask", loss_mask)
        if len(loss_mask) and loss_mask[0]:
            raise self._refusal("loss_mask[0] must be false, as nothing predicts the first token")
        for name in TARGET_COLUMNS:
            self._set_column(name, getattr(self, name))
        object.__setattr__(self, "images", stored_images(self.images))
        if self.temperature is not None:
            require_number("A TokenSequence's temperature", self.temperature, MIN_TEMPERATURE, 1e6)
        if self.multiplicity != 1:
            require_number("A TokenSequence's multiplicity", self.multiplicity, 1, 1e9)
        if not isinstance(self.filters, Filters | None):
            raise self._refusal(f"filters must be the `filters` of a SamplingParams, not {self.filters!r}")
        if self.episode is not None:
            require_integer("A TokenSequence's episode", self.episode, 0)

    @classmethod
    def from_sample(cls, prompt_ids: Sequence[int], sample: Sample, **fields: Any) -> Self:
        """The sample's tokens are the targets, but for those that a grammar constrained.

        `fields` are any others, such as `advantages`. A column may have a value for each of its tokens.
        """
        recorded = {name: getattr(sample, name) for name in SAMPLERS_FIELDS}
        token_ids = [*prompt_ids, *sample.token_ids]
        whole = cls(token_ids, np.arange(len(token_ids)) >= len(prompt_ids), **recorded | fields)
        return whole.without_targets(sample.constrained_at)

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

    def with_columns(self, **columns: Any) -> Self:
        """Like `dataclasses.replace` for `TARGET_COLUMNS`, but quicker, as the rest is not checked again."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self))
        for name, values in columns.items():
            if name not in TARGET_COLUMNS:
                raise self._refusal(f"{name} is none of the columns {', '.join(TARGET_COLUMNS)}")
            object.__setattr__(changed, name, None)
            changed._set_column(name, values)
        return changed

    def without_targets(self, places: Sequence[int]) -> Self:
        """The targets at these places, counted among the targets, become context."""
        if not len(places):
            return self
        loss_mask = self.loss_mask.copy()
        loss_mask[self.target_places[places]] = False
        columns = {name: getattr(self, name) for name in TARGET_COLUMNS}
        kept: dict[str, Any] = {
            name: np.delete(values, places) for name, values in columns.items() if values is not None
        }
        return replace(self, loss_mask=loss_mask, **kept)

    @cached_property
    def target_places(self) -> np.ndarray:
        return self.loss_mask.nonzero()[0]

    @cached_property
    def content_keys(self) -> np.ndarray:
        """Sequences share a pass over their first tokens as far as these are equal."""
        return self.image_layout.content_keys(self.token_ids) if self.image_layout else self.token_ids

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

    def __getstate__(self) -> dict[str, Any]:
        """A step's sequences hold thousands of small arrays, which pickle several times faster as bytes."""
        state = {name: value for name, value in vars(self).items() if name not in _DERIVED}
        return state | {name: state[name].tobytes() for name in _DTYPES if state[name] is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arrays: dict[str, np.ndarray] = {
            name: np.frombuffer(state[name], _DTYPES[name]) for name in _DTYPES if state[name] is not None
        }
        vars(self).update(state | arrays)

    def _set_column(self, name: str, given: Any) -> None:
        if given is None:
            return
        values = self._read(name, given, "iu" if TARGET_COLUMNS[name] is np.int64 else "biuf")
        if values.shape == self.token_ids.shape:
            values = values[self.loss_mask]
        elif values.ndim and values.shape != (self.target_count,):
            raise self._refusal(
                f"{name} has the shape {list(values.shape)}. Give one number, one for each of the "
                f"{self.target_count} targets, or one for each of the {len(self.token_ids)} tokens"
            )
        if name in FINITE_COLUMNS and values.size and not abs(values).max() <= LARGEST_FLOAT32:
            raise self._refusal(f"{name} must be finite in float32")
        self._keep(name, values if values.ndim else values.repeat(self.target_count))

    def _read(self, name: str, given: Any, kinds: str) -> np.ndarray:
        try:
            # By way of a list, a tensor may be on any device, in any dtype, and part of a graph.
            values = np.asarray(given.tolist() if hasattr(given, "requires_grad") else given)
        except (RuntimeError, TypeError, ValueError) as error:
            raise self._refusal(f"{name} is no array of numbers ({error})") from None
        if values.size and values.dtype.kind not in kinds:
            wanted = "integers" if kinds == "iu" else "numbers"
            raise self._refusal(f"{name} must hold {wanted}, not {values.dtype}")
        return values

    def _keep(self, name: str, values: np.ndarray) -> np.ndarray:
        """A copy, so that it still holds what was checked when it is trained on."""
        kept: np.ndarray = values.astype(_DTYPES[name])
        kept.flags.writeable = False
        object.__setattr__(self, name, kept)
        return kept

    def _refusal(self, problem: str) -> RolloutError:
        return RolloutError(f"In the TokenSequence{self.origin and ' of '}{self.origin}, {problem}.")


def by_episode(sequences: Sequence[TokenSequence], places: Iterable[int] | None = None) -> list[list[int]]:
    """The places of each episode's sequences. One without an `episode` is alone."""
    episodes: dict[int, list[int]] = {}
    for place in range(len(sequences)) if places is None else places:
        number = sequences[place].episode
        episodes.setdefault(-1 - place if number is None else number, []).append(place)
    return list(episodes.values())
