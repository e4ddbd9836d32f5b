"""Real Ray actors under a controller in this process, so that a test can reach into them."""

import math
import os
import signal
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import ray
from ray import cloudpickle

from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.controller import Controller
from rollout.controller.job import start_job
from rollout.controller.launch import prepare, start_policy
from rollout.controller.reinforcement import Reinforcement
from rollout.controller.run_folder import RunFolder, open_run_folder
from rollout.policy.policy import Policy
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.tracker import Tracker
from rollout.training.rank import TrainingRank


class LiveJob:
    """Starting actors is slow, so tests share them, and each goes back to the same checkpoint."""

    def __init__(self, job, policy):
        self._job, self.policy, self.colocation = job, policy, policy.colocation
        self.config, self.task, self.scoring = job.config, job.task, job.scoring
        self.workers, self.trainers = self.colocation.workers, self.colocation.trainers
        self.replicas = self.workers.replicas
        self._begin(self.config)
        self.controller.take_step()

    def rewind(self):
        self.colocation.give_to_trainers_after_failure()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.colocation, "most_restarts", math.inf)
            # Only step 1 is saved: it is the last of the stored run, and this one's never comes.
            self._begin(replace(self.config, steps=10**6))
        self.colocation.restarts = 0

    def step(self):
        """The next step's metrics, apart from those of its speed."""
        self.controller.take_step()
        row = self.folder.logs.metrics.rows()[self.controller.step]
        return {key: value for key, value in row.items() if not key.startswith(("time/", "speculation/"))}

    def run_anew(self, overrides):
        """Another whole run on these actors, whose trainers are built again. Returns its folder."""

        def build_rank(actor, config):
            actor.rank = TrainingRank(config, actor.device)

        config, task = prepare(load_config("train", TrainConfig, overrides))
        self.colocation.give_to_trainers_after_failure()
        self.colocation.config = config
        self.trainers.call(build_rank, config)
        self.policy = Policy.on(self.colocation)
        with open_run_folder(config, task) as folder:
            self._controller(config, task, folder).run()
        return folder.path

    def in_engine(self, function, *arguments, rank=-1):
        return ray.get(self.replicas.handles[rank].__ray_call__.remote(function, *arguments))

    def in_trainer(self, function, *arguments, rank=-1):
        """The actor's trainer is its `rank.policy`."""
        return ray.get(self.trainers.handles[rank].__ray_call__.remote(function, *arguments))

    def _begin(self, config):
        self.folder = RunFolder(config, self.task)
        self.controller = self._controller(config, self.task, self.folder)
        self.sampler, self.collector = self.controller.method.sampler, self.controller.method.collector
        self.controller.begin()

    def _controller(self, config, task, folder):
        tracker = Tracker(folder.logs, ProgressDisplay(config.steps, quiet=True))
        method = Reinforcement(replace(self._job, config=config, task=task), self.policy, tracker)
        return Controller(config, self.policy, method, folder, tracker)


@contextmanager
def live_job(output_dir, overrides):
    overrides = [
        *overrides,
        "steps=1",
        "validation.every=1",
        "checkpoint.every=0",
        f"output_dir={output_dir}",
    ]
    config, task = prepare(load_config("train", TrainConfig, overrides))
    with start_job(config, task) as job, start_policy(job) as policy:
        yield LiveJob(job, policy)


def send_by_value(module_name):
    """Actors cannot import the tests."""
    cloudpickle.register_pickle_by_value(sys.modules[module_name])


def strike(actor, method, number=signal.SIGKILL, after_calls=0):
    """In an engine actor: signal itself at a later call of one of its engine's methods."""
    run, left = getattr(actor.engine, method), iter(range(after_calls))

    def struck(*arguments):
        if next(left, None) is None:
            os.kill(os.getpid(), number)
        return run(*arguments)

    setattr(actor.engine, method, struck)


send_by_value(__name__)
