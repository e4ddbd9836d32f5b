"""`rollout train`'s own loop, with a real engine, trainer and scorer in this process in place of actors."""

import os
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch.distributed as dist

from rollout import Engine
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.controller import Controller
from rollout.controller.job import Job
from rollout.controller.launch import prepare
from rollout.controller.reinforcement import Reinforcement
from rollout.controller.run_folder import open_run_folder
from rollout.rewards import scoring
from rollout.rewards.scorer import Scorer
from rollout.tracking.dashboards import open_dashboards
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.tracker import Tracker
from tests.training.conftest import LocalPolicy


class LocalPool:
    def __init__(self, config, actor_class, *settings):
        self._scorer, self._settings = Scorer(), settings

    def start(self):
        return self._scorer.start(*self._settings)

    def submit(self, content, *_):
        result = Future()
        result.set_result(self._scorer.run([content])[0])
        return result

    def close(self):
        pass


class LocalWorkers(Engine):
    """It takes the options that a pool of replicas does."""

    def submit(self, *arguments, affinity=None, **options):
        return super().submit(*arguments, **options)

    def step(self, run_ahead=False):
        return super().step()


class GeneratingPolicy(LocalPolicy):
    def __init__(self, config, workers, on_sync):
        super().__init__(config, "cpu")
        self.colocation = SimpleNamespace(check_for_stop=lambda: None)
        self._workers, self._on_sync, self._synced = workers, on_sync, None

    def engines(self):
        if self._synced != self.version:
            update = self._workers.begin_update()
            update.write_all(self._on_sync(self.named_weights()))
            update.commit(self.version)
            self._synced = self.version
        return self._workers


@contextmanager
def one_rank():
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def local_run(settings, on_sync=lambda named_weights: named_weights):
    """A controller that has not begun."""
    config, task = prepare(load_config("train", TrainConfig, ["device=cpu", *settings]))
    with (
        one_rank(),
        patch.object(scoring, "ScorerPool", LocalPool),
        scoring.start_scoring(config, task) as scorers,
        LocalWorkers(config.model.path, **config.engine_keywords()) as workers,
        open_run_folder(config, task) as folder,
        open_dashboards(config, folder.run_id) as dashboards,
    ):
        policy = GeneratingPolicy(config, workers, on_sync)
        tracker = Tracker(folder.logs, ProgressDisplay(config.steps), dashboards)
        method = Reinforcement(Job(config, task, None, scorers, None, lambda: None), policy, tracker)
        yield Controller(config, policy, method, folder, tracker)
        tracker.write_report()
