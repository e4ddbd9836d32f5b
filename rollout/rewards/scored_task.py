"""What the rewards need to know of a run."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from rollout.chat.templates import ChatFormat
from rollout.data.prompts import Problem
from rollout.rewards.by_source import RewardsBySource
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
    by_source: RewardsBySource = field(default_factory=RewardsBySource, kw_only=True)

    @cached_property
    def columns(self) -> list[str]:
        return list({name: None for problem in self.train + self.val for name in problem.example.row})

    def scored_by(self, reward: str) -> "ScoredTask":
        """With only the rows that get the reward of this name."""
        train, val = (
            [problem for problem in problems if self.by_source.applies(reward, problem.example)]
            for problems in (self.train, self.val)
        )
        return replace(self, train=train, val=val)
