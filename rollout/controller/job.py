"""Starts what training and evaluation both need: Ray, the devices, the scorers, environments and agents."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rollout.config import TrainConfig
from rollout.controller.task import Task
from rollout.episodes.dialogue import Dialogue, start_dialogue
from rollout.rewards.reward_models import RewardModels
from rollout.rewards.scoring import Scoring, start_scoring
from rollout.workers.connection import ray_connection
from rollout.workers.placement import Bundles, reserve

if TYPE_CHECKING:
    from rollout.controller.agents import Agents


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    task: Task
    bundles: Bundles
    scoring: Scoring
    dialogue: Dialogue | None
    check_for_stop: Callable[[], None]
    agents: "Agents | None" = None


@contextmanager
def start_job(
    config: TrainConfig,
    task: Task,
    say: Callable[[str], None] = lambda note: None,
    check_for_stop: Callable[[], None] = lambda: None,
) -> Iterator[Job]:
    with (
        _agents(config, task) as agents,
        ray_connection(config.ray.address, config.workers),
        start_scoring(config, task) as scoring,
    ):
        for note in scoring.notes + ([agents.note] if agents else []):
            say(note)
        with (
            start_dialogue(config, task.episode_code, task.tools, task.chat) as dialogue,
            closing(
                reserve(config.workers, config.tensor_parallel, config.device, config.ray, holds_cpus=True)
            ) as bundles,
            closing(RewardModels(config, bundles, check_for_stop)) as scoring.models,
        ):
            yield Job(config, task, bundles, scoring, dialogue, check_for_stop, agents)


def _agents(config: TrainConfig, task: Task) -> AbstractContextManager["Agents | None"]:
    if not config.episodes.agent:
        return nullcontext()
    from rollout.controller.agents import start_agents  # imports FastAPI

    return start_agents(config, task)
