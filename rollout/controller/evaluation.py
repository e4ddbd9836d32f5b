"""`rollout eval`: one validation, with no trainer."""

import json
import logging
import secrets
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from rollout.config import EvalConfig, SamplesConfig
from rollout.controller.checkpoints import FORMAT_VERSION
from rollout.controller.job import start_job
from rollout.controller.launch import prepare
from rollout.controller.pinned_models import PinnedModels
from rollout.controller.record import Record
from rollout.controller.run_folder import locked_folder
from rollout.controller.sampler import Sampler
from rollout.controller.stopping import StopSignals
from rollout.controller.validation import describe_validation, validate
from rollout.errors import RolloutError
from rollout.policy.colocation import start_workers
from rollout.tracking.dashboards import open_dashboards
from rollout.tracking.eval_display import EvalDisplay
from rollout.tracking.logs import CONFIG_FILE, EVAL_CONFIG_FILE, RunLogs, replace_file
from rollout.tracking.startup import Startup
from rollout.tracking.tracker import Tracker
from rollout.workers.lifecycle import Supervisor

logger = logging.getLogger(__name__)


def evaluate(config: EvalConfig) -> None:
    startup, models = Startup(), PinnedModels()
    config = replace(config, output_dir=_own_folder(config), samples=SamplesConfig(None))
    config, task = prepare(config, models)
    logs = RunLogs(Path(config.output_dir))
    sources = Counter(problem.source_name for problem in task.val if problem.source_name)
    with (
        StopSignals() as signals,
        locked_folder(logs.folder),
        EvalDisplay(Counter(problem.dataset for problem in task.val), sources) as display,
    ):
        if logs.metrics.path.exists():
            raise RolloutError(f"{logs.folder} already holds results. Choose another output_dir.")
        logs.require_room(range(1), is_new=not (logs.folder / EVAL_CONFIG_FILE).exists())
        held_out = " that training holds out of data.train" if config.data.val is None else ""
        display.say(f"Evaluating {config.model_label} on {len(task.val)} prompts{held_out}")
        display.say(describe_validation(config, task))
        settings = {"format_version": FORMAT_VERSION} | Record.of_job(config, task, models.names).content
        settings["started"] = task.started.isoformat()
        replace_file(logs.folder / EVAL_CONFIG_FILE, json.dumps(settings, indent=2) + "\n")
        startup.show_wait = display.show_wait
        with ExitStack() as cleanup:
            job = cleanup.enter_context(start_job(config, task, display.say, signals.check, startup))
            startup.wait_for("engines")
            supervisor = Supervisor(config.recovery.restarts_per_step)
            workers = cleanup.enter_context(start_workers(config, job.bundles, supervisor))
            if config.wandb.project:
                startup.wait_for("wandb")
            dashboards = cleanup.enter_context(open_dashboards(config, secrets.token_hex(6)))
            tracker = Tracker(logs, display, dashboards)
            tracker.add(startup.end(display.say))
            sampler = Sampler(job, lambda: workers, tracker)
            validate(config, task, sampler, tracker, 0, lambda done: display.show_count(done, "prompts"))
            tracker.end_step(0)
        display.say(f"The metrics and every sample are in {logs.folder}")


def _own_folder(config: EvalConfig) -> str:
    """A training run's config file names that run's folder."""
    run = Path(config.output_dir).expanduser()
    if not (run / CONFIG_FILE).exists():
        return config.output_dir
    folder = run / "eval" / f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    logger.warning(
        "%s holds a training run, so the results go in %s. The model is model.path=%s.",
        run,
        folder,
        config.model.path,
    )
    return str(folder)
