"""Looks inside an engine, for the rest of this package and the tests."""

from rollout.engine.engine import Engine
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


def layout_of(engine: Engine) -> Layout:
    return engine._layout
