"""Looks inside an engine, for the rest of this package and the tests."""

from collections.abc import Sequence
from typing import Any

from rollout.engine.engine import Engine
from rollout.engine.interface import AnyEngine
from rollout.engine.runner import Overrule
from rollout.engine.scheduler.sequence import Drawn
from rollout.engine.text import TextCodec
from rollout.memory.audit import unowned_tensors
from rollout.ops.self_check import KernelResult
from rollout.weights.layout import Layout


def audit(engine: Engine) -> list[str]:
    """Every tensor on the engine's device that it can reach and that has no wake policy."""
    with engine._working():
        engine._record_pending()
        return unowned_tensors(engine._memory, {"engine": engine})


def kernel_results(engine: Engine) -> list[KernelResult]:
    with engine._working():
        engine._require_ready()
        return list(engine._kernel_check.results())


def overrule_draws(engine: Engine, overrule: Overrule | None, rescores: bool = False) -> None:
    """For benchmarks. With `rescores`, log-probs are those of the new tokens, at the cost of another pass."""
    with engine._working():
        engine._require_ready()
        engine._drop_kv()  # graphs are captured again
        engine._runner.overrule_draws(overrule, rescores)


def layout_of(engine: AnyEngine) -> Layout:
    return engine._layout


def description_of(engine: AnyEngine) -> tuple[Any, TextCodec]:
    """The config and the tokenizer that it started with."""
    return engine._config, engine._text


def progress(engine: AnyEngine, request_id: int, reported: Sequence[int]) -> list[Drawn]:
    """What each sample of an open request has drawn after its first `reported` tokens."""
    return engine._progress(request_id, reported)
