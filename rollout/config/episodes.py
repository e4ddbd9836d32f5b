"""Samples of several turns, or of several steps."""

from dataclasses import field
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass

from rollout.config.section import NonNegativeInt, PositiveInt, Section
from rollout.errors import RolloutError


@dataclass
class EpisodesConfig(Section):
    prefix = "episodes."
    # calculator, python, FILE.py:FUNCTION, or one FILE.py:CLASS whose methods are tools.
    tools: list[str] = field(default_factory=list)
    environment: str | None = None  # FILE.py:CLASS, or openenv
    # FILE.py:FUNCTION, which gets a row and returns a reward. A verifiers taskset brings its own.
    agent: str | None = None
    max_turns: PositiveInt = 8  # of the model; sampling.max_tokens covers them all, with the observations
    max_calls: PositiveInt = 256  # of an agent, in place of max_turns; each has sampling.max_tokens
    # For one call of a tool or of a method, or for an agent's own work between its calls of the model.
    timeout_s: Annotated[float, Field(ge=0.1, le=1e6)] = 60
    max_observation_characters: PositiveInt = 8000
    options: dict[str, Any] = field(default_factory=dict)  # keywords of the class, or of the agent
    max_open: PositiveInt = 512  # instances, agents, or calls of functions at a time; others wait

    def __post_init__(self) -> None:
        if self.tools and self.environment:
            raise RolloutError("Set episodes.tools or episodes.environment, not both.")
        if self.agent and (self.tools or self.environment):
            raise RolloutError(
                "An agent runs its own tools. Leave out episodes.tools and episodes.environment."
            )
        if self.agent and self.max_turns != EpisodesConfig.max_turns:
            raise RolloutError(
                "An agent takes its own turns. Use episodes.max_calls, not episodes.max_turns."
            )


@dataclass
class PartialConfig(Section):
    prefix = "partial."
    extra_prompts: NonNegativeInt = 0  # started beyond prompts_per_step; unfinished groups go on later
    max_staleness: PositiveInt = 3  # how many updates old a trained token may be
