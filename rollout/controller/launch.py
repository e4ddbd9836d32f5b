"""Checks all that can be checked cheaply, then starts the workers and runs the controller."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from rollout.config import EvalConfig, TrainConfig
from rollout.controller.controller import Controller, Method
from rollout.controller.epochs import describe_epochs, with_steps_of_epochs
from rollout.controller.job import Job, generates, start_job
from rollout.controller.migrate import upgrade_config
from rollout.controller.pinned_models import PinnedModels
from rollout.controller.preflight import check_learning
from rollout.controller.reinforcement import Reinforcement
from rollout.controller.run_folder import StoredRun, open_run_folder
from rollout.controller.stopping import StopSignals
from rollout.controller.supervised import Supervised, describe_targets
from rollout.controller.task import Task, load_task
from rollout.controller.validation import describe_validation
from rollout.engine.sizing import require_kv_tokens
from rollout.errors import RolloutError
from rollout.models.registry import build_model, read_config
from rollout.models.rotary import context_length
from rollout.models.sharding import TensorRanks
from rollout.policy.checks import check_adapter
from rollout.policy.colocation import Colocation
from rollout.policy.gpu_plan_text import choices_of
from rollout.policy.policy import Policy
from rollout.tracking.dashboards import open_dashboards
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.startup import Startup
from rollout.tracking.tracker import Tracker
from rollout.weights.files import find_model, weight_files

Config = TypeVar("Config", bound=TrainConfig)


def train(config: TrainConfig) -> None:
    startup, models = Startup(), PinnedModels()
    config, task = prepare(config, models)
    with (
        StopSignals() as signals,
        open_run_folder(config, task, models.names) as folder,
        ProgressDisplay(config.steps) as display,
    ):
        model_folder = folder.checkpoints.path(config.steps)
        if folder.is_finished and folder.resumed:
            return display.say(
                f"This run has finished, and its model is in {model_folder}. "
                f"Raise {config.length_key} to go on."
            )
        if folder.is_finished:
            return display.say(
                f"This run has finished, though {model_folder} is no longer there. Its results are kept. "
                "To train again, choose another output_dir."
            )
        display.say(
            f"Training {config.model_label} on {len(task.train)} prompts, with {len(task.val)} held out. "
            f"Watch it in {folder.path / 'report.html'}"
        )
        if config.epochs:
            display.say(describe_epochs(config))
        is_supervised = config.algorithm.is_supervised
        if is_supervised:
            display.say(describe_targets(task.train, config.steps * config.prompts_per_step))
        if generates(config, task):
            display.say(describe_validation(config, task))
        if folder.resumed:
            display.say(f"Resuming after step {folder.resumed.step}")
        startup.show_wait = display.show_wait
        with ExitStack() as cleanup:
            job = cleanup.enter_context(start_job(config, task, display.say, signals.check, startup))
            policy = cleanup.enter_context(start_policy(job))
            if config.wandb.project:
                startup.wait_for("wandb")
            dashboards = cleanup.enter_context(open_dashboards(config, folder.run_id))
            display.say(f"Workers: {config.workers}, on {job.bundles.device}")
            plan = policy.colocation.plan
            for note in policy.colocation.notes + (choices_of(plan) if plan else []):
                display.say(note)
            signals.defer()
            tracker = Tracker(folder.logs, display, dashboards)
            tracker.add(startup.end(display.say))
            method: Method = (Supervised if is_supervised else Reinforcement)(job, policy, tracker)
            try:
                Controller(config, policy, method, folder, tracker).run()
            finally:
                tracker.write_report()
        display.say(f"Saved the model to {model_folder}")


@contextmanager
def start_policy(job: Job) -> Iterator[Policy]:
    """Started at once, so that whatever is wrong shows before the first step."""
    config, wait_for = job.config, job.startup.wait_for
    colocation = Colocation(config, job.bundles, job.check_for_stop, job.task.context_length, wait_for)
    with Policy.on(colocation) as policy:
        if generates(config, job.task):
            colocation.start_engines()
        wait_for("trainers")
        colocation.require_shared(Path(config.output_dir))
        colocation.give_to_trainers()
        gc.freeze()  # a full collection over torch and transformers would hold a step up for half a second
        try:
            yield policy
        finally:
            gc.unfreeze()


def prepare(config: Config, models: PinnedModels | None = None) -> tuple[Config, Task]:
    """The task, and the config with its open values settled and its paths valid in any process."""
    output_dir = Path(config.output_dir).expanduser().resolve()
    if {"runtime_resources", "working_dir_files"} <= set(output_dir.parts):
        raise RolloutError(
            f"output_dir={config.output_dir} is inside Ray's copy of the working directory, which is "
            "deleted after the job. Give an absolute path on storage that every node shares."
        )
    models = models or PinnedModels()
    stored = StoredRun(output_dir, config)
    models.recall(stored.record)
    config = models.pin(upgrade_config(config, stored.record))
    model_folder = find_model(config.model.path, weights=False)
    model_config = read_config(model_folder)
    ranks = TensorRanks(config.tensor_parallel)
    build_model(model_config, ranks, config.engine.quantization, config.engine.implementation)  # or refuses
    context = context_length(model_config, config.engine.max_model_len, "engine.max_model_len")
    text = config.text_codec()
    task = load_task(config, text, context, stored.started, stored.task_reader(config))
    config = _with_images_settled(config, task)
    max_model_len = config.engine.max_model_len or task.context_length
    require_kv_tokens(config.engine.kv_cache_tokens, max_model_len)
    if not isinstance(config, EvalConfig):
        config = check_learning(with_steps_of_epochs(config, task), task, text)
    if config.model.load_format != "dummy":
        weight_files(find_model(config.model.path, weights=True))
    check_adapter(config, model_config)

    return replace(
        config,
        engine=replace(config.engine, max_model_len=max_model_len),
        sampling=replace(config.sampling, max_tokens=task.max_tokens),
        output_dir=str(output_dir),
    ), task


def _with_images_settled(config: Config, task: Task) -> Config:
    """A job that can meet no image loads no vision tower."""
    images = config.engine.images
    if task.has_images:
        if images is False:
            raise RolloutError("The data has images, and engine.images is false. Leave that out.")
        images = True
    elif images is None and not task.episode_code and config.trainer.freeze_vision_tower:
        images = False
    return replace(config, engine=replace(config.engine, images=images))
