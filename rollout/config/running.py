"""How a run is placed, watched and saved. None of it changes what is learnt."""

import re
from dataclasses import field
from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from rollout.config.generation import SamplingConfig
from rollout.config.section import NonNegativeFloat, NonNegativeInt, PositiveInt, Section, one_of
from rollout.errors import RolloutError, prefixed_errors
from rollout.models.versions import install_advice, installed_version
from rollout.types import SamplingParams

Timeout = Annotated[float, Field(ge=3, le=1e7)]


@dataclass
class SyncConfig(Section):
    prefix = "sync."
    bucket_mib: Annotated[float, Field(ge=0.001, le=16_384)] = 256  # each trainer holds two
    transport: Annotated[str, one_of("auto", "shared_memory")] = "auto"  # auto: CUDA IPC where it works


class Schedule(Section):
    every: int

    def is_due(self, step: int, last_step: int) -> bool:
        return step == last_step or (self.every > 0 and step % self.every == 0)


@dataclass
class ValidationConfig(Schedule):
    prefix = "validation."
    every: NonNegativeInt = 5  # steps; the last is always validated, and 0 means no other between
    at_start: bool = True  # validate the starting model too, as step 0
    n: int = 1  # samples of each prompt; pass@K is reported for the powers of two up to n, and for n
    temperature: float | None = None  # null: greedy for one sample, and sampling.temperature for more
    top_p: float | None = None  # null: sampling.top_p
    max_tokens: int | None = None  # null: sampling.max_tokens
    # Those that decide whether a sample passes. docs/evaluation.md says which do if it is empty.
    pass_rewards: list[str] = field(default_factory=list)
    pass_threshold: Annotated[float, Field(ge=-1e30, le=1e30)] = 1  # each must reach it, before its weight

    def is_due(self, step: int, last_step: int) -> bool:
        return self.at_start if step == 0 else super().is_due(step, last_step)

    def params(self, sampling: SamplingConfig) -> SamplingParams:
        temperature = self.temperature
        if temperature is None:
            temperature = 0 if self.n == 1 else sampling.temperature
        own = {"top_p": self.top_p, "max_tokens": self.max_tokens}
        given = {key: value for key, value in own.items() if value is not None}
        with prefixed_errors("validation: "):
            params = sampling.params(n=self.n, temperature=temperature, **given)
        if params.n > 1 and params.temperature == 0:
            raise RolloutError(
                f"validation.n={self.n} at temperature 0 would repeat one sample. "
                "Set validation.temperature above 0, or validation.n=1."
            )
        return params


@dataclass
class CheckpointConfig(Schedule):
    prefix = "checkpoint."
    every: NonNegativeInt = 50  # steps; the last is always saved, and 0 means only that one
    keep: PositiveInt | None = None  # how many of the newest to keep; null keeps all
    weights_every: NonNegativeInt = 0  # steps between extra ones of the model alone, all kept; 0 writes none
    best: str | None = None  # a metric, such as val/reward/mean, by which checkpoints/best is chosen
    best_is: Annotated[str, one_of("highest", "lowest")] | None = (
        None  # null: lowest for a loss, else highest
    )

    def __post_init__(self) -> None:
        if self.best is not None and not self.best.startswith("val/"):
            raise RolloutError(
                f"checkpoint.best must name a validation metric, such as val/reward/mean, not {self.best!r}."
            )

    def settle_best_is(self) -> None:
        is_loss = re.fullmatch(r"val/([^/]+/)?loss", self.best or "")
        self.best_is = self.best_is or ("lowest" if is_loss else "highest")
        if is_loss and self.best_is == "highest":
            raise RolloutError(f"The best {self.best} is the lowest. Leave out checkpoint.best_is.")


@dataclass
class GuardConfig(Section):
    prefix = "guard."
    # The largest mean gap to train on. null: 0.01 in float32, 0.15 in half precision, 0.3 with FP8.
    logprob_gap: NonNegativeFloat | None = None


@dataclass
class RecoveryConfig(Section):
    prefix = "recovery."
    restarts_per_step: NonNegativeInt = 3  # of engines that died or stalled
    engine_timeout_s: Timeout = 300  # for one batch, wake or bucket
    start_timeout_s: Timeout = 3600  # for an engine's start, which may compile kernels
    trainer_timeout_s: Timeout = 14_400  # for one step, save or load
    # After a signal, a step that is being trained has this long to finish, and is then undone.
    stop_grace_s: Annotated[float, Field(ge=0, le=1e7)] = 10


@dataclass
class WandbConfig(Section):
    prefix = "wandb."
    project: str | None = None  # set it to log to W&B
    entity: str | None = None
    name: str | None = None  # null: the last part of output_dir
    mode: Annotated[str, one_of("online", "offline")] | None = None  # null: WANDB_MODE, or else online

    def __post_init__(self) -> None:
        if self.project is None and (self.entity or self.name or self.mode):
            raise RolloutError("W&B is off until wandb.project is set. Set it, or leave the other keys out.")


@dataclass
class TensorboardConfig(Section):
    prefix = "tensorboard."
    enabled: bool = False  # writes each step's metrics to output_dir/tensorboard

    def __post_init__(self) -> None:
        if self.enabled and not installed_version("tensorboard"):
            raise RolloutError(f"tensorboard.enabled needs that package. {install_advice('tensorboard')}")


@dataclass
class SamplesConfig(Section):
    prefix = "samples."
    prompts: NonNegativeInt | None = None  # how many prompts' samples to save at each step; null saves all


@dataclass
class RayConfig(Section):
    prefix = "ray."
    address: str | None = None  # null: RAY_ADDRESS if set (`ray job submit` sets it), else a private Ray
    cpus_per_worker: PositiveInt | None = None  # null: an equal share of a node, at most 8
    placement_timeout_s: Annotated[float, Field(ge=1)] = 120
