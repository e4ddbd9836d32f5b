"""Starts what training and evaluation both need: Ray, the devices, the scorers, environments and agents."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rollout.config import EvalConfig, TrainConfig
from rollout.controller.task import Task
from rollout.episodes.dialogue import Dialogue, start_dialogue
from rollout.policy.trainers import TrainerActor
from rollout.rewards.classifier_actors import ClassifierActor
from rollout.rewards.reward_models import RewardModels
from rollout.rewards.scoring import Scoring, start_scoring
from rollout.tracking.startup import Startup
from rollout.workers.connection import ray_connection
from rollout.workers.placement import Bundles, reserve
from rollout.workers.worker import Worker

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
    startup: Startup = field(default_factory=Startup)


@contextmanager
def start_job(
    config: TrainConfig,
    task: Task,
    say: Callable[[str], None] = lambda note: None,
    check_for_stop: Callable[[], None] = lambda: None,
    startup: Startup | None = None,
) -> Iterator[Job]:
    startup = startup or Startup()
    with ExitStack() as cleanup:
        agents = dialogue = None
        if config.episodes.agent:
            startup.wait_for("agent")
            from rollout.controller.agents import start_agents  # imports the server

            agents = cleanup.enter_context(start_agents(config, task))
        startup.wait_for("Ray")
        cleanup.enter_context(ray_connection(config.ray.address, config.workers))
        check_for_stop()  # Python drops an interrupt that comes while Ray forks
        bundles = reserve(config.workers, config.tensor_parallel, config.device, config.ray, holds_cpus=True)
        cleanup.callback(bundles.close)
        _start_processes(config, task, bundles)

        startup.wait_for("scorers")
        scoring = cleanup.enter_context(start_scoring(config, task))
        for note in scoring.notes + ([agents.note] if agents else []):
            say(note)
        if task.episode_code and not agents:
            startup.wait_for("tools")
            dialogue = cleanup.enter_context(start_dialogue(config, task.episode_code, task.tools, task.chat))
        if scoring.needs_devices:
            startup.wait_for("reward models")
        scoring.models = cleanup.enter_context(closing(RewardModels(config, bundles, check_for_stop)))
        yield Job(config, task, bundles, scoring, dialogue, check_for_stop, agents, startup)


def generates(config: TrainConfig, task: Task) -> bool:
    """Whether the job needs engines."""
    return not config.algorithm.is_supervised or bool(task.rewards)


def _start_processes(config: TrainConfig, task: Task, bundles: Bundles) -> None:
    """They import side by side, and then take their turns on the devices."""
    if not isinstance(config, EvalConfig):
        bundles.start_early(TrainerActor)
    bundles.start_early(Worker, count=generates(config, task) + bool(config.judge.path))
    if config.classifier.path:
        bundles.start_early(ClassifierActor)
