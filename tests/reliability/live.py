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
from rollout.workers.inspection import replicas_of

from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.controller import Controller
from rollout.controller.launch import prepare
from rollout.controller.run_folder import RunFolder, open_run_folder
from rollout.episodes.dialogue import start_dialogue
from rollout.policy.colocation import colocate
from rollout.rewards.scoring import start_scoring
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.tracker import Tracker
from rollout.workers.connection import ray_connection


class LiveJob:
    """Starting actors is slow, so tests share them, and each goes back to the same checkpoint."""

    def __init__(self, config, task, colocation, scoring, dialogue):
        self.config, self.task, self.scoring, self.dialogue = config, task, scoring, dialogue
        self.colocation, self.workers, self.trainers = colocation, colocation.workers, colocation.trainers
        self.replicas = replicas_of(self.workers)
        self.controller = self._controller()
        self.controller.begin()
        self.controller.take_step()

    def rewind(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.colocation, "most_restarts", math.inf)
            self.colocation.hand_over_to_trainers()
        self.colocation.end_step()
        self.controller = self._controller()
        self.controller.begin()

    def step(self):
        """The next step's metrics, apart from those of its speed."""
        self.controller.take_step()
        row = self.folder.logs.metrics.rows()[self.controller.step]
        return {key: value for key, value in row.items() if not key.startswith(("time/", "speculation/"))}

    def run_anew(self, overrides):
        """Another whole run on these actors, whose trainers are built again. Returns its folder."""

        def build_trainer(actor, config):
            actor.trainer = type(actor.trainer)(config, actor.device)

        config, task = prepare(load_config("train", TrainConfig, overrides))
        self.colocation.hand_over_to_trainers()
        self.trainers.call(build_trainer, config)
        with open_run_folder(config, task) as folder:
            tracker = Tracker(folder.logs, ProgressDisplay(config.steps, quiet=True))
            Controller(config, task, self.colocation, self.scoring, folder, tracker).run()
        return folder.path

    def in_engine(self, function, *arguments, rank=-1):
        return ray.get(self.replicas.handles[rank].__ray_call__.remote(function, *arguments))

    def in_trainer(self, function, *arguments, rank=-1):
        return ray.get(self.trainers.handles[rank].__ray_call__.remote(function, *arguments))

    def _controller(self):
        # Only step 1 is saved: it is the last of the stored run, and the controller's never comes.
        config = replace(self.config, steps=10**6) if hasattr(self, "folder") else self.config
        folder = self.folder = RunFolder(config, self.task)
        return Controller(
            config,
            self.task,
            self.colocation,
            self.scoring,
            folder,
            Tracker(folder.logs, ProgressDisplay(1, quiet=True)),
            self.dialogue,
        )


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
    with (
        ray_connection(None, config.workers),
        start_scoring(config, task) as scoring,
        start_dialogue(config, task.episode_code, task.tools, task.chat) as dialogue,
        colocate(config) as colocation,
    ):
        yield LiveJob(config, task, colocation, scoring, dialogue)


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
