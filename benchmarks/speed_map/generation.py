"""`Engine`, the server and `RolloutWorkers` on the recorded workload, and `Engine` on the scripted one."""

import gc
import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.speed_map import clients
from benchmarks.speed_map.bench import SAMPLES, TOOL_TURNS, Bench
from benchmarks.speed_map.floors import generation_floor
from benchmarks.speed_map.models import SHAPE, recorded
from rollout import Engine, SamplingParams
from rollout.bench.engine_timings import random_adapter, time_generation
from rollout.bench.replay import Replay
from rollout.bench.workloads import Workload
from rollout.config import LoraConfig, ServeConfig
from rollout.config.generation import ModelConfig
from rollout.engine.text import TextCodec
from rollout.models.registry import build_model, read_config
from rollout.server.launch import create_server, listen
from rollout.server.service import Service
from rollout.training.adapter_choice import first_adapter

SEED = 0
PARAMS = SamplingParams(seed=SEED)
BUSIEST_CLIENTS = 0.5  # of one core, over the timed span


def engine_and_server(bench: Bench) -> None:
    bench.measure("floor", lambda size: generation_floor(bench.model(SHAPE), recorded(bench, size)))
    with Engine(bench.model(SHAPE), **_keywords(bench)) as engine:
        engine.overrule_draws(Replay(recorded(bench, "large"), SEED))
        bench.measure("engine", partial(_time_recorded, bench, engine, PARAMS))
        bench.measure("engine-top_p", partial(_time_recorded, bench, engine, replace(PARAMS, top_p=0.9)))
        if bench.wants("serve", "serve-stream"):
            engine.overrule_draws(Replay(recorded(bench, "large"), SEED, sent_apart=True))
            with _serving(bench, engine) as port:
                bench.measure("serve", partial(_time_clients, bench, engine, port, False))
                bench.measure("serve-stream", partial(_time_clients, bench, engine, port, True))


def engine_with_lora(bench: Bench) -> None:
    adaptable = build_model(read_config(bench.model(SHAPE))).parameters.adaptable
    adapter, _ = first_adapter(LoraConfig(rank=16), adaptable)
    with Engine(bench.model(SHAPE), adapter=adapter, **_keywords(bench)) as engine:
        engine.update_weights(random_adapter(adapter))
        engine.overrule_draws(Replay(recorded(bench, "large"), SEED))
        bench.measure("engine-lora", partial(_time_recorded, bench, engine, PARAMS))


def workers(bench: Bench) -> None:
    from rollout import RolloutWorkers

    replay = Replay(recorded(bench, "large"), SEED)
    with RolloutWorkers(bench.model(SHAPE), **_keywords(bench)) as started:
        # Worker.overrule_draws would add a pass over the logits, which the engine's figure lacks.
        started.replicas.call(lambda worker: worker.engine.overrule_draws(replay))
        bench.measure("workers", partial(_time_recorded, bench, started, PARAMS))


def scripted_engine(bench: Bench) -> None:
    with Engine(bench.model("gsm8k"), device=bench.scale.device) as engine:

        def seconds(turns: int, size: str) -> float:
            workload = scripted(bench, size, turns)
            return bench.warm_median(lambda: time_generation(engine, workload, PARAMS))

        bench.measure("scripted-engine", partial(seconds, 1))
        bench.measure("scripted-engine-long", partial(seconds, TOOL_TURNS))


def scripted(bench: Bench, size: str, turns: int = 1) -> Workload:
    """The scripted model's prompts and lengths."""
    codec = TextCodec(bench.model("gsm8k"), read_config(bench.model("gsm8k")))
    prompts = [codec.encode(chat).tolist() for chat in bench.chats(size)]
    return Workload("scripted", prompts, [[turns * bench.scale.turn_tokens] * SAMPLES for _ in prompts])


def _keywords(bench: Bench) -> dict[str, Any]:
    return {"device": bench.scale.device, "load_format": "dummy"}


def _time_recorded(bench: Bench, engine: Any, params: SamplingParams, size: str) -> float:
    workload = recorded(bench, size)
    return bench.warm_median(lambda: time_generation(engine, workload, params))


@contextmanager
def _serving(bench: Bench, engine: Engine) -> Iterator[int]:
    """What `rollout serve` runs, on an engine that replays. Gives its port."""
    config = ServeConfig(model=ModelConfig(path=str(bench.model(SHAPE))), port=0, model_name=SHAPE)
    with listen(config) as listener, closing(Service(engine, config.max_queued_samples)) as service:
        server = create_server(config, service)
        gc.freeze()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def _time_clients(bench: Bench, engine: Engine, port: int, streams: bool, size: str) -> float:
    workload = recorded(bench, size)
    params = workload.sampling(PARAMS)
    common = {name: getattr(params, name) for name in ("max_tokens", "ignore_eos", "stop_token_ids")}
    common |= {"model": SHAPE, "logprobs": 0, "return_token_ids": True}
    common |= {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
    bodies = [
        common | {"prompt": prompt, "seed": SEED + number}
        for prompt in workload.prompts
        for number in range(SAMPLES)
    ]

    def seconds() -> float:
        engine.reset_prefix_cache()
        command = [sys.executable, "-m", clients.__name__, str(port)]
        result = json.loads(subprocess.check_output(command, input=json.dumps(bodies), text=True))
        if result["tokens"] != workload.output_tokens:
            raise RuntimeError(f"The clients got {result['tokens']} of {workload.output_tokens} tokens.")
        busy = result["cpu_seconds"] / result["seconds"]
        bench.note(f"busy share of the clients of serve{'-stream' if streams else ''}/{size}", busy)
        if busy > BUSIEST_CLIENTS:
            raise RuntimeError(
                f"The clients were busy for {busy:.0%} of the time, and may have set the pace."
            )
        return result["seconds"]

    return bench.warm_median(seconds)
