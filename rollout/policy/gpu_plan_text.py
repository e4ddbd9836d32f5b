"""A GPU's memory plan in words, with the changes that would make it fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any

from rollout.config import PolicyConfig
from rollout.errors import RolloutError
from rollout.models.registry import QUANTIZATIONS
from rollout.policy.checks import check_trainer
from rollout.policy.gpu_plan import BUCKETS, GENERATING, GIB, PROCESSES, TRAINING, Gpu, GpuPlan, PolicyUse

Changes = dict[str, Any]
"""By dotted key."""
NAME_WIDTH, COLUMN_WIDTH = 24, 16
RANKS = (16, 8, 4)
WORKER_COUNTS = (2, 4, 8, 16, 32, 64)
SHORTEST_SEQUENCE = 256
MEMORY_KEYS = (
    "engine.gpu_memory_utilization",
    "engine.kv_cache_tokens",
    "engine.max_batch_size",
    "engine.prefill_chunk_tokens",
    "trainer.micro_batch_tokens",
    "trainer.gradient_checkpointing",
    "trainer.offload",
)


def table_of(plan: GpuPlan) -> str:
    phases = plan.phases
    names = list(dict.fromkeys(name for parts in (phases[TRAINING], *phases.values()) for name in parts))
    names.sort(key=lambda name: (name == PROCESSES, name == BUCKETS))
    rows = [["GiB on each GPU", *phases]]
    rows += [
        [name, *(_gib(parts[name]) if name in parts else "" for parts in phases.values())] for name in names
    ]
    rows += [["Total", *(_gib(sum(parts.values())) for parts in phases.values())]]
    return "\n".join(
        (name.ljust(NAME_WIDTH) + "".join(cell.rjust(COLUMN_WIDTH) for cell in cells)).rstrip()
        for name, *cells in rows
    )


def choices_of(plan: GpuPlan) -> list[str]:
    """What it has settled."""
    lines = [f"The memory plan's peak is {_gib(plan.peak)} GiB, of the {_gib(plan.limit)} that it may use."]
    if GENERATING in plan.phases:
        engine, verb = plan.config.engine, "stays on" if plan.trainer_stays else "leaves"
        lines += [
            f"The engine has KV for {plan.kv_tokens:,} tokens, runs up to {engine.max_batch_size} samples at "
            f"once, and prefills {engine.prefill_chunk_tokens:,} tokens at a time.",
            f"The trainer {verb} the GPU while the engine generates (see trainer.offload).",
        ]
    if not plan.needs.has_own_trainer:
        lines.append(
            f"A micro-batch of {plan.row_tokens:,} tokens recomputes {plan.recomputed_layers} of the "
            f"{plan.needs.pass_costs.layers} layers."
        )
    return lines


def shortfall_of(plan: GpuPlan) -> str:
    """For a plan that does not fit. Each remedy has been planned."""
    lines = [
        f"This run does not fit: it needs {_gib(plan.peak)} GiB of each GPU, and may use {_gib(plan.limit)}.",
        table_of(plan),
    ]
    if remedies := list(_remedies(plan)):
        return "\n".join([*lines, "It would fit with any one of these:", *(f"  {each}" for each in remedies)])
    return "\n".join([*lines, "No setting that was tried makes it fit. Use a smaller model."])


def _remedies(plan: GpuPlan) -> Iterator[str]:
    """The smallest change of each kind that is enough."""
    for kind in _kinds_of_change(plan.use.config):
        for changes in kind:
            if changed := _fitting(plan.use, plan.gpu, changes):
                settings = (f"{key}={'null' if value is None else value}" for key, value in changes.items())
                yield f"{' '.join(settings)} (a peak of {_gib(changed.peak)} GiB)"
                break

    length = plan.use.config.engine.max_model_len or plan.needs.model.max_position_embeddings
    while (length := 1 << (length - 1).bit_length() - 1) >= SHORTEST_SEQUENCE:
        use = replace(plan.use, longest_sequence=min(length, plan.use.longest_sequence or 0))
        if _fitting(use, plan.gpu, {"engine.max_model_len": length}):
            yield f"engine.max_model_len={length}, and prompts and sampling.max_tokens that add up to no more"
            break

    gib = math.ceil(plan.peak / GIB)
    if _fitting(
        plan.use, Gpu(gib * GIB, max(gib * GIB, plan.gpu.card_bytes)), {"gpu_memory_gib": float(gib)}
    ):
        yield f"{gib} GiB of each GPU"


def _kinds_of_change(config: PolicyConfig) -> Iterator[list[Changes]]:
    given = [key for key in MEMORY_KEYS if reduce(getattr, key.split("."), config) is not None]
    yield [*({key: None} for key in given), dict.fromkeys(given)]

    lower = [rank for rank in RANKS if config.lora.path is None and rank < (config.lora.rank or math.inf)]
    ranks: list[Changes] = [{"lora.rank": rank} for rank in lower]
    yield ranks
    for quantization in QUANTIZATIONS:
        if quantization not in (None, config.engine.quantization):
            kept: list[Changes] = [{}] if config.lora.is_on else []
            yield [rank | {"engine.quantization": quantization} for rank in kept + ranks]
    yield [{"engine.kv_cache_dtype": "fp8"}]

    counts = [count for count in WORKER_COUNTS if count >= config.workers]
    sizes = [size for size in WORKER_COUNTS if size > config.tensor_parallel]
    yield [
        *({"workers": count} for count in counts),
        *(
            {"workers": count, "tensor_parallel": size}
            for count, size in product(counts, sizes)
            if size <= count
        ),
    ]


def _fitting(use: PolicyUse, gpu: Gpu, changes: Changes) -> GpuPlan | None:
    """None too if the changes do not suit the model or the other settings."""
    fields: Changes = {}
    try:
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            if section:
                fields[section] = replace(fields.get(section, getattr(use.config, section)), **{name: value})
            else:
                fields[name] = value
        plan = GpuPlan(replace(use, config=replace(use.config, **fields)), gpu)
        check_trainer(plan.config, plan.needs.model)
    except RolloutError:
        return None
    return plan if plan.fits else None


def _gib(size: int) -> str:
    return f"{size / GIB:.2f}"
