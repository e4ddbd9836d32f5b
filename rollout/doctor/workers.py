"""Starts real workers on a small random model, and tries all that passes between their devices."""

import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from rollout.cluster.connection import ray_connection
from rollout.cluster.engines import EnginesLost, Generation
from rollout.cluster.placement import reserve, split_replicas
from rollout.cluster.workers import Workers
from rollout.config import TrainConfig
from rollout.doctor.collective import wrong_stages
from rollout.doctor.findings import Finding, judged
from rollout.doctor.trial import MODEL
from rollout.errors import RolloutError, list_some
from rollout.trainer import ScoredGroup
from rollout.types import Group, SamplingParams

PARAMS = SamplingParams(n=4, max_tokens=12, seed=0)
REMEDY = (
    "Do not train with these workers. Run it again with NCCL_DEBUG=INFO to see NCCL's own account, "
    "and check that the GPUs reach each other. If it was only slow, raise --deadline."
)


def check_workers(config: TrainConfig) -> Iterator[Finding]:
    """The first check that raises ends them all, as the ranks may then be out of step."""
    name = "workers start"
    try:
        with ExitStack() as cleanup:
            workers = _start(config, cleanup)
            yield Finding(name, "ok", f"{config.workers} on {workers.device}")
            for name, check in CHECKS.items():
                passed, detail, remedy = check(workers, config)
                yield judged(name, passed, detail, remedy)
    except (RolloutError, EnginesLost) as error:
        yield Finding(name, "FAILED", str(error), REMEDY)


def _start(config: TrainConfig, cleanup: ExitStack) -> Workers:
    cleanup.enter_context(ray_connection(config.ray.address, config.workers))
    placement = reserve(config)
    cleanup.callback(placement.release)
    # The nodes need share no storage, so each gets the model's config under the same path.
    folder, size = Path("/tmp", f"rollout-doctor-{secrets.token_hex(8)}"), config.tensor_parallel
    model = MODEL | {
        "vocab_size": 1024 * size,
        "intermediate_size": 512 * size,
        "num_attention_heads": 2 * size,
        "num_key_value_heads": size,
    }
    on_each_node = partial(placement.run_on_each_node, timeout_s=config.recovery.start_timeout_s)
    on_each_node(partial(_write_config, folder, model))
    cleanup.callback(on_each_node, partial(shutil.rmtree, folder, ignore_errors=True))
    trial = replace(
        config,
        output_dir=str(folder),
        model=replace(config.model, path=str(folder), load_format="dummy"),
        engine=replace(config.engine, max_batch_size=32, poison_on_wake=True),
        # Large enough for one step to change every tensor in half precision.
        trainer=replace(config.trainer, learning_rate=1e-2),
    )
    return Workers(trial, placement)


def _write_config(folder: Path, model: dict[str, object]) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model))


def _placement(workers: Workers, config: TrainConfig) -> tuple[bool, str, str]:
    """That each engine shares its trainer's GPU was checked at the start."""
    nodes, devices = workers.trainers.call("node"), workers.trainers.call("identity")
    if workers.device == "cuda" and len(set(devices)) < len(devices):
        return False, "two workers have the same GPU", "Let Ray set CUDA_VISIBLE_DEVICES for its actors."
    if split := split_replicas(nodes, config.tensor_parallel):
        remedy = "It works, slowly. Choose a tensor_parallel that divides each node's free GPUs."
        return False, f"replica {list_some(map(str, split))} spans nodes", remedy
    counts = [str(nodes.count(node)) for node in dict.fromkeys(nodes)]
    return True, f"ranks by node: {' + '.join(counts)}; no replica spans nodes", ""


def _collectives(workers: Workers, _config: TrainConfig) -> tuple[bool, str, str]:
    results = workers.engines.call("apply", wrong_stages)
    wrong = [f"rank {rank} {stage}" for rank, (_, stages) in sorted(results.items()) for stage in stages]
    if wrong:
        return False, f"wrong values on {list_some(wrong)}", REMEDY
    return True, f"{results[0][0]}: exact before and after both sleep levels", ""


def _sharded_update(workers: Workers, _config: TrainConfig) -> tuple[bool, str, str]:
    """The trainer also holds the engines' log-probs against its own, before it takes its step."""
    _sync(workers, version=0)
    before, groups = workers.engines.call("weight_checksums"), _generate(workers)
    workers.sleep()
    workers.reload_trainers()
    rewards = [float(number) for number in range(PARAMS.n)]
    metrics = workers.train([ScoredGroup(group.prompt_ids, group.samples, rewards) for group in groups])
    _sync(workers, version=1)
    after = workers.engines.call("weight_checksums")
    if any(after[rank] == before[rank] for rank in after):
        return False, "a training step did not change an engine's weights", REMEDY
    count, gap = sum(map(len, after.values())), metrics["mismatch/logprob_abs_mean"]
    return True, f"{count} checksums agree after a training step; log-prob gap {gap:.1e}", ""


def _generation_across_sleep(workers: Workers, _config: TrainConfig) -> tuple[bool, str, str]:
    before = _generate(workers)
    workers.engines.call("sleep", 1)
    workers.wake_up("weights")
    workers.wake_up("kv_cache")
    if _generate(workers) != before:
        return False, "other output after a level 1 sleep", REMEDY
    workers.engines.call("sleep", 2)
    workers.reload_trainers()
    _sync(workers, version=1)
    if _generate(workers) != before:
        return False, "other output after a level 2 sleep", REMEDY
    return True, "the same output after both sleep levels", ""


def _sync(workers: Workers, version: int) -> None:
    workers.wake_up("weights")
    workers.sync_weights(version)
    workers.offload_trainers()
    workers.wake_up("kv_cache")
    workers.verify_weights()


def _generate(workers: Workers) -> list[Group]:
    prompts = [list(range(first, first + 40)) for first in range(len(workers.engines.actors))]
    generation = Generation(prompts, [PARAMS] * len(prompts), workers.engines.replicas, lambda *_: None)
    workers.engines.generate(generation, between_slices=lambda: None)
    return generation.groups()


CHECKS = {
    "rank placement": _placement,
    "collectives": _collectives,
    "sharded update": _sharded_update,
    "workers' sleep": _generation_across_sleep,
}
