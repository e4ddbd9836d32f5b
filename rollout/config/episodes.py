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
    # calculator, FILE.py:FUNCTION, or one FILE.py:CLASS whose methods are tools.
    tools: list[str] = field(default_factory=list)
    environment: str | None = None  # FILE.py:CLASS, or openenv
    max_turns: PositiveInt = 8  # of the model; sampling.max_tokens covers them all, with the observations
    timeout_s: Annotated[float, Field(ge=0.1, le=1e6)] = 60  # for one call of a tool, or of a method
    max_observation_characters: PositiveInt = 8000
    options: dict[str, Any] = field(default_factory=dict)  # keywords of the environment's or tools' class
    max_open: PositiveInt = 512  # instances of the class at a time, and calls of functions; others wait

    def __post_init__(self) -> None:
        if self.tools and self.environment:
            raise RolloutError("Set episodes.tools or episodes.environment, not both.")


@dataclass
class PartialConfig(Section):
    prefix = "partial."
    extra_prompts: NonNegativeInt = 0  # started beyond prompts_per_step; unfinished groups go on later
    max_staleness: PositiveInt = 3  # how many updates old a trained token may be
