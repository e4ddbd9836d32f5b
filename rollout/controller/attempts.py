"""A sample that is drawn in several goes: over the turns of an episode, or across weight updates."""

from dataclasses import dataclass, field, replace
from typing import Self

from rollout.tasks.episodes.dialogue import Response
from rollout.types import OBSERVED, Ending, Episode, Sample


@dataclass(frozen=True)
class Attempt:
    """Plain values only, so that a checkpoint can hold it. Token ids are only ever appended."""

    max_tokens: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    turn_start: int = 0
    text: str = ""
    """Of the latest turn."""
    messages: list[dict[str, str]] = field(default_factory=list)
    awaits_response: bool = False
    environment_reward: float = 0.0
    tool_errors: int = 0
    ending: Ending | None = None
    failure: str | None = None

    @property
    def turns(self) -> int:
        return sum(each["role"] == "assistant" for each in self.messages)

    def begun_turn(self) -> Sample | None:
        turn = slice(self.turn_start, None)
        begun = Sample(
            self.token_ids[turn], self.logprobs[turn], self.weight_versions[turn], self.text, "abort"
        )
        return begun if begun.token_ids else None

    def after_drawing(self, turn: Sample, has_dialogue: bool) -> Self:
        """`turn` is all of the current turn so far."""
        drawn = replace(
            self,
            token_ids=self.token_ids[: self.turn_start] + turn.token_ids,
            logprobs=self.logprobs[: self.turn_start] + turn.logprobs,
            weight_versions=self.weight_versions[: self.turn_start] + turn.weight_versions,
            text=turn.text,
        )
        if turn.finish_reason == "abort":
            return drawn
        drawn = replace(drawn, messages=[*self.messages, {"role": "assistant", "content": turn.text}])
        if turn.finish_reason != "stop":
            return replace(drawn, ending=turn.finish_reason)
        return replace(drawn, awaits_response=True) if has_dialogue else replace(drawn, ending="finished")

    def after_response(self, response: Response, observation_ids: list[int]) -> Self:
        length = len(self.token_ids) + len(observation_ids)
        answered = replace(
            self,
            awaits_response=False,
            environment_reward=self.environment_reward + response.reward,
            tool_errors=self.tool_errors + response.tool_errors,
            ending=response.ending or ("length" if length >= self.max_tokens else None),
            failure=response.failure,
        )
        if answered.ending:
            return answered
        return replace(
            answered,
            token_ids=self.token_ids + observation_ids,
            logprobs=self.logprobs + [0.0] * len(observation_ids),
            weight_versions=self.weight_versions + [OBSERVED] * len(observation_ids),
            turn_start=length,
            messages=self.messages + response.observations,
        )

    def as_sample(self, has_dialogue: bool) -> Sample:
        assert self.ending is not None
        sample = Sample(
            self.token_ids,
            self.logprobs,
            self.weight_versions,
            self.text,
            "length" if self.ending == "length" else "error" if self.ending == "error" else "stop",
        )
        if not has_dialogue:
            return sample
        names = "messages", "ending", "environment_reward", "tool_errors", "failure"
        return Episode(**vars(sample), **{name: getattr(self, name) for name in names})
