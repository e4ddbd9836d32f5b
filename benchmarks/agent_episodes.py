"""Agents of 8 turns: what outliving an update gains, what the endpoint costs, and the host's memory.

python benchmarks/agent_episodes.py training model.path=Qwen/Qwen3-1.7B   # tools take 0.05 to 2 s
python benchmarks/agent_episodes.py endpoint model.path=Qwen/Qwen3-1.7B   # instant tools

Further KEY=VALUE settings are those of `rollout train`. A step has 512 episodes, or 5,120 with
prompts_per_step=640.
"""

import gc
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
from openai import OpenAI

TURNS = 8
CACHED = "episode/cached_prompt_fraction"
SETTINGS = [
    f"episodes.agent={__file__}:agent",
    *("data.train=seeds:10000", "data.val_size=1", "steps=5", "prompts_per_step=64", "sampling.n=8"),
    *("sampling.max_tokens=64", "engine.max_model_len=2048"),
    *("validation.at_start=false", "validation.every=0"),
]
if __name__ != "__main__":  # imported as the agent's file
    client = OpenAI()


def agent(row: dict[str, Any], slowest_s: float = 2.0) -> float:
    """Its tools' times are log-uniform. Its reward is noise, so that every group is trained on."""
    messages: list[Any] = [{"role": "user", "content": f"Write a long story about the number {row['seed']}."}]
    for turn in range(TURNS):
        if turn and slowest_s:
            time.sleep(0.05 * (slowest_s / 0.05) ** random.random())
        reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message
        messages += [reply, {"role": "user", "content": f"The die shows {turn}. Go on."}]
    return random.random()


def memory_of(process: psutil.Process) -> int:
    """PSS counts a shared page once in the sum. Page tables are the kernel's, and come on top."""
    with suppress(psutil.Error, OSError), open(f"/proc/{process.pid}/status") as status:
        page_tables = sum(int(line.split()[1]) * 1024 for line in status if line.startswith("VmPTE"))
        return process.memory_full_info().pss + page_tables
    return 0


def last_value(key: str, settings: list[str]) -> int:
    return int([each for each in settings if each.startswith(f"{key}=")][-1].partition("=")[2])


def run_job(settings: list[str]) -> list[dict[str, float]]:
    """Its metrics. It is ended before its last step, which starts no extra groups and waits for a save."""
    steps, agents, whole = last_value("steps", settings), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        command = [sys.executable, "-m", "rollout", "train", *settings]
        job = psutil.Popen([*command, f"steps={steps + 2}", f"output_dir={folder}"])
        while not metrics.exists() or metrics.read_text().count("\n") <= steps:
            if job.poll() is not None:
                raise subprocess.CalledProcessError(job.returncode, job.args)
            time.sleep(2)
            with suppress(psutil.Error):
                sizes = {each: memory_of(each) for each in [job, *job.children(recursive=True)]}
                whole = max(whole, sum(sizes.values()))
                hosts = [each for each in job.children() if "rollout.episodes.host" in each.cmdline()]
                own = [each for host in hosts for each in [host, *host.children(recursive=True)]]
                agents = max(agents, sum(sizes.get(each, 0) for each in own))
        processes = [job, *job.children(recursive=True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=5)  # the next job measures the GPU's free memory
        print(f"host memory at most: {whole / 2**30:.1f} GiB, of which agents have {agents / 2**30:.1f}")
        return [json.loads(line) for line in metrics.read_text().splitlines()[: steps + 1]]


def train(settings: list[str]) -> float:
    """Trained tokens a second. The first step warms up."""
    rows = run_job(settings)
    steps = range(2, len(rows)) or range(1, len(rows))
    seconds = sum(rows[step]["time/step"] for step in steps)
    speed = sum(rows[step]["train/tokens"] for step in steps) / seconds
    # A step whose episodes had all ended before it has no such figure.
    cached = fmean(rows[step][CACHED] for step in steps if CACHED in rows[step])
    phases = {
        name: fmean(rows[step][f"time/{name}"] for step in steps) for name in ("step", "generate", "train")
    }
    print("seconds:", ", ".join(f"{name} {each:.1f}" for name, each in phases.items()))
    print(f"{speed:,.0f} trained tokens a second, and {cached:.1%} of prompt tokens found in the cache")
    return speed


def compare_training(settings: list[str]) -> None:
    prompts = last_value("prompts_per_step", settings)
    print("Each step waits for its episodes:")
    waiting = train(settings)
    print("Episodes outlive updates:")
    # With twice the groups in flight, twice the agents must be open.
    outliving = train([f"partial.extra_prompts={prompts}", "episodes.max_open=1024", *settings])
    print(f"{outliving / waiting:.2f} times the speed")


def compare_endpoint(settings: list[str]) -> None:
    """Imports are here, as each agent's process would otherwise hold torch."""
    from rollout.cli.settings import load_config
    from rollout.config import TrainConfig
    from rollout.controller.job import start_job
    from rollout.controller.launch import prepare
    from rollout.controller.open_groups import OpenGroups
    from rollout.policy.colocation import start_workers
    from rollout.workers.lifecycle import Supervisor

    config, task = prepare(load_config("train", TrainConfig, [*settings, "episodes.options.slowest_s=0"]))
    count, params = config.prompts_per_step, config.sampling.params(seed=0)
    with start_job(config, task) as job, start_workers(config, job.bundles, Supervisor(0)) as workers:
        loop, open_turns = workers.step_loop, set()
        gc.freeze()  # as `rollout train` does

        def take_turn(number: int, ids: list[int], calls: tuple[Any, ...]) -> None:
            """As many tokens as the agent's call added and drew."""
            call, *later = calls
            prompt = ids + call.token_ids[: -len(call.logprobs)].tolist()
            turn = replace(params, n=1, max_tokens=len(call.logprobs), ignore_eos=True, seed=None)

            def go_on(drawn: Future[Any]) -> None:
                open_turns.remove(drawn)
                if later:
                    known = prompt + drawn.result().samples[0].token_ids
                    take_turn(number, known if later[0].sequence == call.sequence else [], tuple(later))

            open_turns.add(drawn := loop.submit(prompt, turn, affinity=number))
            drawn.add_done_callback(go_on)

        for label in ("warm-up", "measured"):
            groups = OpenGroups(agents=job.agents)
            for number, problem in enumerate(task.train[:count]):
                groups.add(number, problem, params, version=0)
            workers.reset_prefix_cache()
            began = time.perf_counter()
            groups.run(loop, count)
            through_agents = time.perf_counter() - began

            workers.reset_prefix_cache()
            began = time.perf_counter()
            for number, group in groups.take(count).items():
                for episode in group.episodes:
                    if episode.failure:
                        sys.exit(episode.failure)
                    take_turn(number, [], episode.calls)
            while open_turns:
                loop.advance()
            direct = time.perf_counter() - began
            print(
                f"{label}: {through_agents:.2f} s against {direct:.2f} s, {through_agents / direct:.2f} times"
            )


if __name__ == "__main__":
    comparisons = {"training": compare_training, "endpoint": compare_endpoint}
    if len(sys.argv) < 2 or sys.argv[1] not in comparisons:
        sys.exit(__doc__)
    comparisons[sys.argv[1]]([*SETTINGS, *sys.argv[2:]])
