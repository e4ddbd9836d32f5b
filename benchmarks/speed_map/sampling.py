"""`Policy`'s step, and the drawing and scoring of one batch, on the scripted model."""

import tempfile
from functools import partial

from benchmarks.own_loop_against_train import own_step
from benchmarks.speed_map.bench import SAMPLES, TOOL_TURNS, Bench
from benchmarks.speed_map.floors import generation_floor, update_arithmetic
from benchmarks.speed_map.generation import scripted
from rollout import Policy, SamplingParams
from rollout.bench.engine_timings import timed
from rollout.cli.settings import load_config
from rollout.config import EvalConfig
from rollout.controller.job import start_job
from rollout.controller.launch import prepare
from rollout.controller.sampler import Sampler
from rollout.policy.colocation import start_workers
from rollout.tracking.logs import RunLogs
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.tracker import Tracker
from rollout.workers.lifecycle import Supervisor


def policy(bench: Bench) -> None:
    model, params = bench.model("gsm8k"), SamplingParams(n=SAMPLES, max_tokens=bench.scale.turn_tokens)

    def floor(size: str) -> float:
        workload = scripted(bench, size)
        return generation_floor(model, workload) + update_arithmetic(model, workload)

    bench.measure("step-floor", floor)
    with Policy(model, {"device": bench.scale.device, "trainer.learning_rate": 1e-6}) as started:

        def seconds(size: str) -> float:
            step = partial(own_step, started, scripted(bench, size).prompts, params)
            return bench.warm_median(lambda: timed(step))

        bench.measure("policy", seconds)


def scored_batch(bench: Bench, name: str) -> None:
    """As a step or a validation does it, until every sample has its reward and the engine is awake."""
    model, turns, settings = {
        "math": ("math", 1, ["reward=math"]),
        "judge": ("gsm8k", 1, ["reward=judge", f"judge.path={bench.model('judge')}"]),
        "tools": ("tools", TOOL_TURNS, ["episodes.tools=[calculator]", f"episodes.max_turns={TOOL_TURNS}"]),
    }[name]
    with tempfile.TemporaryDirectory(dir=bench.folder) as output:
        settings += [f"data.val={bench.rows_file('large')}", f"output_dir={output}"]
        settings += ["sampling.max_tokens=1024"]  # the script ends each turn
        config, task = prepare(load_config("train", EvalConfig, bench.settings(model) + settings))
        with start_job(config, task) as job, start_workers(config, job.bundles, Supervisor(0)) as workers:
            tracker = Tracker(RunLogs(bench.folder / output), ProgressDisplay(0, quiet=True))
            sampler = Sampler(job, lambda: workers, tracker)

            def draw(count: int) -> None:
                groups = sampler.sample(task.val[:count], [config.sampling.params()] * count, "generate")
                workers.wake_up()
                for episode in (each for group in groups for each in group.episodes):
                    if episode.turns != turns or episode.tool_errors or episode.score.failure:
                        raise RuntimeError(f"A sample left the script: {episode.text!r}, {episode.score}.")

            def seconds(size: str) -> float:
                return bench.warm_median(lambda: timed(partial(draw, bench.scale.prompts[size])))

            bench.measure(name, seconds)
