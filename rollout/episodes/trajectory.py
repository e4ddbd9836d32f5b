"""The one record of a sample, from its first token to its gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from rollout.training.sequences import TokenSequence
from rollout.types import OBSERVED, Ending, Episode, Sample

# Each list of `Sample` that training keeps: its type, and its value for a token that the model did not draw.
SAMPLE_COLUMNS = {
    "token_ids": (np.int32, 0),
    "logprobs": (np.float32, 0.0),
    "weight_versions": (np.int64, OBSERVED),
}
TOKEN = np.dtype([*((name, dtype) for name, (dtype, _) in SAMPLE_COLUMNS.items()), ("loss_mask", np.bool_)])
# With the tokens, these are all that a checkpoint needs of a trajectory that is under way.
PROGRESS = (
    "max_tokens",
    "turn_start",
    "text",
    "messages",
    "awaits_response",
    "environment_reward",
    "tool_errors",
    "ending",
    "failure",
)


@dataclass(frozen=True)
class Verdict:
    """What one reward made of a sample."""

    value: float | None = None
    """None without a failure: this reward does not apply to the sample."""
    failure: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Score:
    reward: float | None
    """None leaves the sample out."""
    verdicts: dict[str, Verdict]
    failure: str | None = None


@dataclass(frozen=True, eq=False)
class Trajectory:
    """A plain sample is an episode of one turn. Tokens are only ever appended."""

    prompt_ids: np.ndarray
    max_tokens: int
    tokens: np.ndarray = field(default_factory=lambda: np.empty(0, TOKEN))
    """Of every turn and observation. `tokens["loss_mask"]` is true where the model drew the token."""
    experts: np.ndarray | None = None
    """With routing replay, those that the engine used: [all tokens but the last, expert layers, chosen]."""
    row: Mapping[str, Any] = field(default_factory=dict)
    origin: str = ""
    """The row's file and line, for messages."""
    is_episode: bool = False
    """Whether tools or an environment answer its turns."""

    turn_start: int = 0
    text: str = ""
    """Of the latest turn."""
    messages: list[dict[str, str]] = field(default_factory=list)
    awaits_response: bool = False
    environment_reward: float = 0.0
    tool_errors: int = 0
    ending: Ending | None = None
    failure: str | None = None

    awaits_reset: bool = False
    awaits_close: bool = False
    """Both are for an episode with an instance of a user's class."""
    prompt: str | list[dict[str, Any]] | None = None
    """The row's prompt with the first observation, if `reset` gave one. `prompt_ids` are then its own too."""
    environment_state: dict[str, Any] = field(default_factory=dict)

    score: Score | None = None
    """Stays None if it ended in an error, for which a reward would be a guess."""
    group: int = 0
    """Its prompt's place in the step."""
    advantage: float = 0.0

    @classmethod
    def of_sample(cls, prompt_ids: Sequence[int], sample: Sample, **fields: Any) -> Self:
        prompt, tokens = np.asarray(prompt_ids, np.int32), tokens_of(vars(sample))
        fields.setdefault("experts", sample.experts)
        return cls(prompt, len(tokens), tokens, **fields)

    @property
    def reward(self) -> float:
        assert self.score is not None and self.score.reward is not None
        return self.score.reward

    @property
    def is_trainable(self) -> bool:
        """An episode whose `reset` failed has no tokens, though `scoring.on_failure` may give it a reward."""
        return self.score is not None and self.score.reward is not None and len(self.tokens) > 0

    @cached_property
    def sequences(self) -> list[TokenSequence]:
        """What a trainer learns from. The model's own tokens are the targets."""
        is_drawn = self.tokens["loss_mask"]
        sequence = TokenSequence(
            np.concatenate([self.prompt_ids, self.tokens["token_ids"]]),
            np.concatenate([np.zeros(len(self.prompt_ids), bool), is_drawn]),
            logprobs=self.tokens["logprobs"][is_drawn],
            weight_versions=self.tokens["weight_versions"][is_drawn],
            experts=self.experts,
            origin=self.origin,
        )
        return [sequence]

    @property
    def token_count(self) -> int:
        """Of all that follows the prompt."""
        return len(self.tokens)

    @property
    def drawn_count(self) -> int:
        """Of the model's own tokens, without observations."""
        return int(self.tokens["loss_mask"].sum())

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    def context(self) -> list[int]:
        """All that comes before the current turn."""
        return self.prompt_ids.tolist() + self.tokens["token_ids"][: self.turn_start].tolist()

    def begun_turn(self) -> Sample | None:
        """What the current turn had drawn when it was paused."""
        tokens = self.tokens[self.turn_start :]
        if not len(tokens):
            return None
        return Sample(**lists_of(tokens), text=self.text, finish_reason="abort", experts=self.experts)

    def after_drawing(self, turn: Sample) -> Self:
        """`turn` is all of the current turn so far."""
        tokens = np.concatenate([self.tokens[: self.turn_start], tokens_of(vars(turn))])
        drawn = replace(self, tokens=tokens, text=turn.text)
        if turn.experts is not None:  # earlier turns keep those that they were drawn with
            known = turn.experts[:0] if self.experts is None else self.experts
            drawn = replace(drawn, experts=np.concatenate([known, turn.experts[len(known) :]]))
        if turn.finish_reason == "abort":
            return drawn
        drawn = replace(drawn, messages=[*self.messages, {"role": "assistant", "content": turn.text}])
        if turn.finish_reason != "stop":
            return replace(drawn, ending=turn.finish_reason)
        return replace(drawn, awaits_response=True) if self.is_episode else replace(drawn, ending="finished")

    def after_observing(self, messages: list[dict[str, str]], token_ids: list[int]) -> Self:
        length = len(self.tokens) + len(token_ids)
        if length >= self.max_tokens:
            return replace(self, ending="length")
        observed = np.zeros(len(token_ids), TOKEN)
        for name, (_, value) in SAMPLE_COLUMNS.items():
            observed[name] = value
        observed["token_ids"] = token_ids
        tokens = np.concatenate([self.tokens, observed])
        return replace(self, tokens=tokens, turn_start=length, messages=self.messages + messages)

    @property
    def finish_reason(self) -> Any:
        return self.ending if self.ending in ("length", "error") else "stop"

    def as_sample(self) -> Sample:
        """The form in which users' rewards and trainers get it."""
        sample = Sample(**lists_of(self.tokens), text=self.text, finish_reason=self.finish_reason)
        if not self.is_episode:
            return sample
        assert self.ending is not None
        return Episode(
            **vars(sample),
            messages=self.messages,
            ending=self.ending,
            environment_reward=self.environment_reward,
            tool_errors=self.tool_errors,
            failure=self.failure,
            environment_state=self.environment_state,
            prompt=self.prompt,
        )


def tokens_of(lists: Mapping[str, Any]) -> np.ndarray:
    """From the lists of a `Sample`, in which an observed token is marked by its weight version."""
    tokens = np.empty(len(lists["token_ids"]), TOKEN)
    for name in SAMPLE_COLUMNS:
        tokens[name] = lists[name]
    tokens["loss_mask"] = tokens["weight_versions"] != OBSERVED
    return tokens


def lists_of(tokens: np.ndarray) -> dict[str, Any]:
    return {name: tokens[name].tolist() for name in SAMPLE_COLUMNS}
