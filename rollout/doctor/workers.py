"""Starts real workers on a small random model, and tries all that passes between their devices."""

import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from rollout.config import TrainConfig
from rollout.doctor.collective import wrong_stages
from rollout.doctor.findings import Finding, judged
from rollout.doctor.trial import MODEL
from rollout.errors import RolloutError, list_some
from rollout.policy.colocation import Colocation
from rollout.policy.policy import Policy
from rollout.policy.trainers import TrainerActor
from rollout.training.sequences import TokenSequence
from rollout.types import Group, SamplingParams
from rollout.workers.actors import location
from rollout.workers.calls import Deadline
from rollout.workers.connection import ray_connection
from rollout.workers.placement import reserve, split_replicas
from rollout.workers.replicas import WorkersLost
from rollout.workers.worker import Worker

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
            policy = _start(config, cleanup)
            started = f"{config.workers} on {policy.colocation.device_type}."
            yield Finding(name, "ok", " ".join([started, *policy.colocation.notes]))
            for name, check in CHECKS.items():
                passed, detail, remedy = check(policy, config)
                yield judged(name, passed, detail, remedy)
    except (RolloutError, WorkersLost) as error:
        yield Finding(name, "FAILED", str(error), REMEDY)


def _start(config: TrainConfig, cleanup: ExitStack) -> Policy:
    cleanup.enter_context(ray_connection(config.ray.address, config.workers))
    bundles = cleanup.enter_context(
        closing(reserve(config.workers, config.tensor_parallel, config.device, config.ray, holds_cpus=True))
    )
    # The nodes need share no storage, so each gets the model's config under the same path.
    folder, size = Path("/tmp", f"rollout-doctor-{secrets.token_hex(8)}"), config.tensor_parallel
    model = MODEL | {
        "vocab_size": 1024 * size,
        "intermediate_size": 512 * size,
        "num_attention_heads": 2 * size,
        "num_key_value_heads": size,
    }
    deadline = Deadline(config.recovery.start_timeout_s, "--deadline")
    on_each_node = partial(bundles.run_on_each_node, deadline=deadline)
    _write_config(folder, model)
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    on_each_node(partial(_write_config, folder, model))
    cleanup.callback(on_each_node, partial(shutil.rmtree, folder, ignore_errors=True))
    trial = replace(
        config,
        output_dir=str(folder),
        model=replace(config.model, path=str(folder), load_format="dummy"),
        engine=replace(config.engine, max_batch_size=32, poison_on_wake=True),
        # Large enough for one step to change every tensor in half precision.
        trainer=replace(config.trainer, learning_rate=1e-2),
        recovery=replace(config.recovery, restarts_per_step=0),
    )
    policy = cleanup.enter_context(Policy.on(Colocation(trial, bundles)))
    policy.colocation.start_engines()
    policy.colocation.give_to_trainers()
    return policy


def _write_config(folder: Path, model: dict[str, object]) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model))


def _placement(policy: Policy, config: TrainConfig) -> tuple[bool, str, str]:
    """That each engine shares its trainer's GPU is checked at every sync."""
    colocation, device_type = policy.colocation, policy.colocation.device_type
    nodes = list(colocation.trainers.call(TrainerActor.node).values())
    devices = list(colocation.trainers.call(location, device_type).values())
    if split := split_replicas(nodes, config.tensor_parallel):
        remedy = "It works, slowly. Choose a tensor_parallel that divides each node's free GPUs."
        return False, f"replica {list_some(map(str, split))} spans nodes", remedy
    counts = [str(nodes.count(node)) for node in dict.fromkeys(nodes)]
    detail = f"ranks by node: {' + '.join(counts)}; no replica spans nodes"
    if device_type == "cuda" and len(set(devices)) < len(devices):  # NCCL allows that only when told to
        detail += f"; {len(devices)} workers take turns on {len(set(devices))} of the GPUs"
    return True, detail, ""


def _collectives(policy: Policy, _config: TrainConfig) -> tuple[bool, str, str]:
    results = policy.colocation.start_engines().replicas.call(wrong_stages)
    wrong = [f"rank {rank} {stage}" for rank, (_, stages) in results.items() for stage in stages]
    if wrong:
        return False, f"wrong values on {list_some(wrong)}", REMEDY
    return True, f"{results[0][0]}: exact before and after both sleep levels", ""


def _sharded_update(policy: Policy, config: TrainConfig) -> tuple[bool, str, str]:
    """The step also holds the engines' log-probs against the trainer's."""
    before = policy.engines().replicas.call(Worker.weight_checksums)
    sequences = [
        TokenSequence.from_sample(group.prompt_ids, sample, advantages=(-1) ** number)
        for group in _generate(policy, config)
        for number, sample in enumerate(group.samples)
    ]
    policy.forward_backward(sequences, loss="clipped")
    metrics = policy.optim_step()
    after = policy.engines().replicas.call(Worker.weight_checksums)
    if any(after[rank] == before[rank] for rank in after):
        return False, "a training step did not change an engine's weights", REMEDY
    count, gap = sum(map(len, after.values())), metrics["mismatch/logprob_abs_mean"]
    return True, f"{count} checksums agree after a training step; log-prob gap {gap:.1e}", ""


def _generation_across_sleep(policy: Policy, config: TrainConfig) -> tuple[bool, str, str]:
    before = _generate(policy, config)
    policy.engines().sleep(1)
    if _generate(policy, config) != before:
        return False, "other output after a level 1 sleep", REMEDY
    policy.colocation.give_to_trainers()
    if _generate(policy, config) != before:
        return False, "other output after a level 2 sleep", REMEDY
    return True, "the same output after both sleep levels", ""


def _generate(policy: Policy, config: TrainConfig) -> list[Group]:
    prompts = [list(range(first, first + 40)) for first in range(config.workers)]
    return policy.generate(prompts, PARAMS)


CHECKS = {
    "rank placement": _placement,
    "collectives": _collectives,
    "sharded update": _sharded_update,
    "workers' sleep": _generation_across_sleep,
}
