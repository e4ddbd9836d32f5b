"""The programs of others that a job logs to."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Protocol

from rollout.config import TrainConfig
from rollout.tracking.logs import Row
from rollout.tracking.tensorboard_run import TensorboardRun
from rollout.tracking.wandb_run import open_wandb


class Dashboard(Protocol):
    def log(self, step: int, metrics: Mapping[str, float], samples: Mapping[str, list[Row]]) -> None:
        """It never raises, as no dashboard is worth a run."""


@contextmanager
def open_dashboards(config: TrainConfig, run_id: str) -> Iterator[list[Dashboard]]:
    dashboards: list[Dashboard] = []
    with ExitStack() as stack:
        if wandb := stack.enter_context(open_wandb(config, run_id)):
            dashboards.append(wandb)
        if config.tensorboard.enabled:
            folder = Path(config.output_dir) / "tensorboard"
            dashboards.append(stack.enter_context(closing(TensorboardRun(folder))))
        yield dashboards
