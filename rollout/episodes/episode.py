"""`Episode`: one attempt at a prompt, from its first token to its score. It must not import torch."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from rollout.episodes.calls import Call, Message, by_sequence, next_call, token_ids_of
from rollout.images.marks import images_in
from rollout.images.stored import StoredImage
from rollout.types import FinishReason, Sample

if TYPE_CHECKING:
    from rollout.training.sequences import TokenSequence

Ending = Literal["finished", "length", "max_turns", "environment_error", "error"]
OBSERVED = -1  # the weight version of a token that a tool or an environment supplied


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
    advantage: float | None = None
    """None if it is not trained on, or if a critic gives each token its own."""

    def value_of(self, name: str | None) -> float | None:
        """The total, the reward NAME, or NAME/KEY of the dict that it returned."""
        if name is None:
            return self.reward
        reward, _, key = name.partition("/")
        if (verdict := self.verdicts.get(reward)) is None:
            return None
        value = verdict.details.get(key) if key else verdict.value
        return value if isinstance(value, float | int) else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Episode:
    """A plain sample is an episode of one turn. Its lists are never changed in place."""

    prompt_ids: list[int] = field(default_factory=list)
    prompt_images: tuple[StoredImage, ...] = ()
    max_tokens: int = 0
    origin: str = ""
    """The row's file and line, for messages."""
    row: Mapping[str, Any] = field(default_factory=dict)
    is_multi_turn: bool = False
    """Whether tools or an environment answer its turns."""
    is_agent: bool = False
    has_instance: bool = False
    """Of a user's class. Like an agent, it has a state that no checkpoint can hold."""

    calls: tuple[Call, ...] = ()
    """An agent's, in the order of their replies. `token_ids` and `text` are then the last reply's."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    """These three have an entry for each token of every turn and observation."""
    constrained_at: list[int] = field(default_factory=list)
    """As a `Sample`'s, over all of `token_ids`."""
    experts: np.ndarray | None = None
    """With routing replay, those that the engine used: [all tokens but the last, expert layers, chosen]."""

    turn_start: int = 0
    text: str = ""
    """Of the latest turn."""
    messages: list[Message] = field(default_factory=list)
    awaits_response: bool = False
    environment_reward: float = 0.0
    tool_errors: int = 0
    ending: Ending | None = None
    failure: str | None = None

    awaits_reset: bool = False
    awaits_close: bool = False
    """Both are for an episode with an instance of a user's class."""
    prompt: str | list[dict[str, Any]] | None = None
    """The row's prompt with the first observation, if `reset` gave one. `prompt_ids` are then its own too.

    For an agent it is the messages of its first call.
    """
    environment_state: dict[str, Any] = field(default_factory=dict)
    """The public attributes of its environment or its tools' instance at its end, where they are plain."""

    score: Score | None = None
    """Stays None if it ended in an error, for which a reward would be a guess."""

    @cached_property
    def sequences(self) -> list["TokenSequence"]:
        """What a trainer learns from. The model's own tokens are the targets, each in one sequence."""
        from rollout.training.sequences import TokenSequence  # here, as it imports torch

        if self.is_agent:
            sequences = (
                _sequence_of(self.calls, numbers, self.origin) for numbers in by_sequence(self.calls)
            )
            return [each for each in sequences if each.target_count]  # a grammar may have left none
        versions = np.array(self.weight_versions, np.int64)
        is_drawn = versions != OBSERVED
        sequence = TokenSequence(
            np.array(self.prompt_ids + self.token_ids, np.int64),
            np.concatenate([np.zeros(len(self.prompt_ids), bool), is_drawn]),
            logprobs=np.array(self.logprobs, np.float32)[is_drawn],
            weight_versions=versions[is_drawn],
            experts=self.experts,
            images=self.images,
            origin=self.origin,
        )
        return [sequence.without_targets((is_drawn.cumsum() - 1)[self.constrained_at].tolist())]

    @property
    def images(self) -> tuple[StoredImage, ...]:
        """The prompt's, and then the observations'."""
        return self.prompt_images + images_in(self.messages)

    @property
    def reward(self) -> float:
        assert self.score is not None and self.score.reward is not None
        return self.score.reward

    @property
    def is_trainable(self) -> bool:
        """An episode whose `reset` failed has no tokens, nor has an agent that never called."""
        return self.score is not None and self.score.reward is not None and self.drawn_count > 0

    @property
    def token_count(self) -> int:
        """Of all that follows the prompt, or in an agent's sequences their first prompts."""
        if self.is_agent:
            return sum(self.calls[own[-1]].end - self.calls[own[0]].start for own in by_sequence(self.calls))
        return len(self.token_ids)

    @cached_property
    def drawn_count(self) -> int:
        """Of the model's own tokens, without observations."""
        if self.is_agent:
            return sum(len(call.logprobs) for call in self.calls)
        return self.token_count - self.weight_versions.count(OBSERVED)

    @property
    def turns(self) -> int:
        return len(self.calls) or sum(message["role"] == "assistant" for message in self.messages)

    @property
    def is_truncated(self) -> bool:
        """An agent may go on after a reply that was cut off."""
        return self.ending == "length" or any(call.finish_reason == "length" for call in self.calls)

    @property
    def spare_tokens(self) -> int:
        """How far it stayed from its limit. For an agent, the call that came closest counts."""
        if self.is_truncated:
            return 0
        spare = (call.max_tokens - len(call.logprobs) for call in self.calls)
        return min(spare, default=self.max_tokens - len(self.token_ids))

    @property
    def finish_reason(self) -> FinishReason:
        return self.ending if self.ending in ("length", "error") else "stop"

    def context(self) -> list[int]:
        """All that comes before the current turn."""
        if self.calls:
            last = self.calls[-1]
            own = [call for call in self.calls if call.sequence == last.sequence]
            return token_ids_of(own)[: last.start].tolist()
        return self.prompt_ids + self.token_ids[: self.turn_start]

    def begun_turn(self) -> Sample | None:
        """What the current turn had drawn when it was paused."""
        if self.token_count == self.turn_start:
            return None
        turn = slice(self.turn_start, None)
        columns = self.token_ids[turn], self.logprobs[turn], self.weight_versions[turn]
        constrained = [place - self.turn_start for place in self.constrained_at if place >= self.turn_start]
        return Sample(*columns, self.text, "abort", experts=self.experts, constrained_at=constrained)

    def after_drawing(self, turn: Sample) -> Self:
        """`turn` is all of the current turn so far."""
        drawn = replace(
            self,
            token_ids=self.token_ids[: self.turn_start] + turn.token_ids,
            logprobs=self.logprobs[: self.turn_start] + turn.logprobs,
            weight_versions=self.weight_versions[: self.turn_start] + turn.weight_versions,
            constrained_at=[place for place in self.constrained_at if place < self.turn_start]
            + [self.turn_start + place for place in turn.constrained_at],
            text=turn.text,
        )
        if turn.experts is not None:  # earlier turns keep those that they were drawn with
            known = turn.experts[:0] if self.experts is None else self.experts
            drawn = replace(drawn, experts=np.concatenate([known, turn.experts[len(known) :]]))
        if turn.finish_reason == "abort":
            return drawn
        drawn = replace(drawn, messages=[*self.messages, {"role": "assistant", "content": turn.text}])
        if turn.finish_reason != "stop":
            return replace(drawn, ending=turn.finish_reason)
        if self.is_multi_turn:
            return replace(drawn, awaits_response=True)
        return replace(drawn, ending="finished")

    def after_observing(self, messages: list[Message], token_ids: list[int]) -> Self:
        length = self.token_count + len(token_ids)
        if length >= self.max_tokens:
            return replace(self, ending="length")
        return replace(
            self,
            token_ids=self.token_ids + token_ids,
            logprobs=self.logprobs + [0.0] * len(token_ids),
            weight_versions=self.weight_versions + [OBSERVED] * len(token_ids),
            turn_start=length,
            messages=self.messages + messages,
        )

    def after_call(
        self, prompt_ids: Sequence[int], reply: Sample, messages: list[Message], max_tokens: int
    ) -> Self:
        """`messages` are the request's and then the reply, and `max_tokens` was the reply's limit."""
        first_request = self.prompt if self.calls else messages[:-1]
        assert isinstance(first_request, list)
        goes_on = messages[:-1][: len(first_request)] == first_request
        return replace(
            self,
            is_agent=True,
            calls=(*self.calls, next_call(self.calls, prompt_ids, reply, messages, max_tokens)),
            prompt=first_request,
            # Rewards read these after the prompt, which a rewritten history does not follow.
            messages=messages[len(first_request) :] if goes_on else messages[-1:],
            token_ids=reply.token_ids,
            text=reply.text,
        )

    def with_score(self, score: Score) -> Self:
        """Unlike `replace`, this keeps `sequences` if they have been built."""
        scored = copy.copy(self)
        object.__setattr__(scored, "score", score)
        return scored

    def with_sequences(self, sequences: list["TokenSequence"]) -> Self:
        """For its own sequences with more columns."""
        changed = copy.copy(self)
        object.__setattr__(changed, "sequences", sequences)
        return changed

    def for_rewards(self) -> Self:
        """Without the large fields that no reward reads, as it is sent to other processes."""
        return replace(
            self,
            row={},
            prompt_ids=[],
            prompt_images=(),
            logprobs=[],
            weight_versions=[],
            experts=None,
            calls=(),
        )


def _sequence_of(calls: Sequence[Call], numbers: list[int], origin: str) -> "TokenSequence":
    """Only the replies of these calls are targets, and not those of others that their prompts repeat."""
    from rollout.training.sequences import TokenSequence

    own = [calls[number] for number in numbers]
    loss_mask = np.zeros(own[-1].end, bool)
    for call in own:
        loss_mask[call.start : call.end] = True
    experts = [call.experts for call in own if call.experts is not None]
    sequence = TokenSequence(
        token_ids_of(own),
        loss_mask,
        logprobs=np.concatenate([call.logprobs for call in own]),
        weight_versions=np.concatenate([call.weight_versions for call in own]),
        call_numbers=np.repeat(numbers, [len(call.logprobs) for call in own]),
        experts=np.concatenate(experts) if experts else None,
        origin=origin,
    )
    constrained = [call.start + place for call in own for place in call.constrained_at]
    return sequence.without_targets(sequence.target_places.searchsorted(constrained).tolist())
