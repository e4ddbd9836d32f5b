"""`Policy`: a model that generates and trains, on workers that take turns on the same devices."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, Self

from rollout.config import PolicyConfig, from_settings
from rollout.engine.requests import derive_key, list_prompts
from rollout.errors import RolloutError, prefixed_errors
from rollout.policy.checks import check_policy, refuse_loop_settings
from rollout.policy.colocation import Colocation
from rollout.policy.learner import Learner, Result
from rollout.policy.trainers import TrainerActor
from rollout.training.rank import TrainingRank
from rollout.types import AnyPrompt, Group, SamplingParams
from rollout.weights.files import pin, pin_model
from rollout.workers.connection import callers_or_private_ray
from rollout.workers.placement import reserve
from rollout.workers.rollout_workers import RolloutWorkers


class Policy(Learner):
    """Engines and trainers start, sleep, wake and sync when a call needs it. See docs/policy.md."""

    def __init__(self, model: str | os.PathLike[str], settings: Mapping[str, Any] | None = None) -> None:
        """`settings` has the command line's keys, dotted."""
        config = _read_settings(model, settings or {})
        check_policy(config)
        with ExitStack() as cleanup:
            cleanup.enter_context(callers_or_private_ray(config.workers, config.ray.address))
            # Unless it is given a number, it leaves the CPUs to the caller's tasks and to other policies.
            holds_cpus = config.ray.cpus_per_worker is not None
            bundles = reserve(config.workers, config.tensor_parallel, config.device, config.ray, holds_cpus)
            cleanup.enter_context(closing(bundles))
            self._attach(Colocation(config, bundles))
            self._cleanup = cleanup.pop_all()

    @classmethod
    def on(cls, colocation: Colocation) -> Self:
        """For a job that has checked its config, and shares its devices with other models."""
        policy = cls.__new__(cls)
        policy._attach(colocation)
        policy._cleanup = ExitStack()
        return policy

    def _attach(self, colocation: Colocation) -> None:
        super().__init__(colocation.config, colocation)
        self.colocation = colocation
        self._draws = (self._revision, count())

    def generate(
        self, prompts: Iterable[AnyPrompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Group]:
        """As `Engine.generate`, with the present weights. `params` default to the `sampling` settings."""
        prompts = list_prompts(prompts)
        params = self.config.sampling.params() if params is None else params
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        if not (isinstance(each, Sequence) and all(isinstance(one, SamplingParams) for one in each)):
            raise RolloutError("params must be one SamplingParams, or a list with one for each prompt.")
        if any(one.filtered_logprobs for one in each):
            raise RolloutError("The trainer's log-probs are over all tokens, so leave filtered_logprobs out.")
        self.colocation.restarts = 0  # each call has the whole budget, as it may never lead to a step
        return self.engines().generate(prompts, [self._seeded(one) for one in each])

    def engines(self) -> RolloutWorkers:
        """Awake and with the present weights, until the next call that needs the trainers."""
        self._require_no_steps("generate")
        if not self.colocation.engines_have(self._revision):
            self._catch_up()
            self._forget_gradients()
        return self.colocation.give_to_engines(self._revision, self.version)

    def close(self) -> None:
        """Ends the workers, and the private Ray if nothing else uses it."""
        with self._cleanup:
            self.colocation.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask_ranks(
        self, method: Callable[[TrainingRank, Path], Result], folder: Path, while_waiting: Callable[[], None]
    ) -> list[Result]:
        """Straight to the actors, which answer between their other calls."""
        while_waiting()
        trainers = self.colocation.trainers
        calls = {rank: trainers.begin(rank, TrainerActor.run, method, (folder,)) for rank in trainers.ranks}
        return list(trainers.wait(calls, while_waiting=while_waiting).values())

    def _seeded(self, params: SamplingParams) -> SamplingParams:
        """By the `seed` setting, the version and a count, so that a script repeats, also after a load."""
        if self._draws[0] != self._revision:
            self._draws = (self._revision, count())
        seed = derive_key(self.config.seed, self.version, next(self._draws[1]))
        return replace(params, seed=seed) if params.seed is None else params


def _read_settings(model: str | os.PathLike[str], settings: Mapping[str, Any]) -> PolicyConfig:
    if not isinstance(settings, Mapping):
        raise RolloutError(f'settings must be a dict, such as {{"workers": 2}}, not {settings!r}.')
    if "model.path" in settings:
        raise RolloutError("The model is Policy's first argument. Leave model.path out of the settings.")
    refuse_loop_settings(settings)
    config = from_settings(PolicyConfig, {**settings, "model.path": pin(model)}).with_base_and_adapter()
    pinned: dict[str, Any] = {}
    for name, path in config.other_models.items():
        with prefixed_errors(f"{name}.path={path} cannot be used. "):
            pinned[name] = replace(getattr(config, name), path=pin_model(path))
    return replace(config, **pinned)
