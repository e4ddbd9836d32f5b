"""What the rewards need to know of a run."""

from dataclasses import dataclass, field
from functools import cached_property

from rollout.chat.templates import ChatFormat
from rollout.data.prompts import Problem
from rollout.rewards.sources import RewardSource
from rollout.user_code import UserCode


@dataclass(frozen=True)
class ScoredTask:
    train: list[Problem]
    val: list[Problem]
    rewards: list[RewardSource]
    max_tokens: int
    chat: ChatFormat | None = None
    episode_code: list[UserCode] = field(default_factory=list)

    @cached_property
    def columns(self) -> list[str]:
        return list({name: None for problem in self.train + self.val for name in problem.example.row})
