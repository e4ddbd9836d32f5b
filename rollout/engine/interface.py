"""What `Engine` and `RolloutWorkers` have in common, for code that runs on either."""

from collections.abc import Iterable
from typing import Any, Literal, Protocol

from rollout.engine.step_loop import StepLoop
from rollout.engine.text import TextCodec
from rollout.memory.device_memory import Tag
from rollout.weights.layout import Layout
from rollout.weights.update import NamedTensors


class AnyEngine(Protocol):
    model_config: Any
    layout: Layout
    codec: TextCodec

    @property
    def is_ready(self) -> bool: ...

    @property
    def is_sleeping(self) -> bool: ...

    @property
    def max_model_len(self) -> int: ...

    @property
    def weight_version(self) -> int: ...

    @property
    def step_loop(self) -> StepLoop: ...

    def reset_prefix_cache(self) -> None: ...

    def sleep(self, level: Literal[1, 2] = 1) -> None: ...

    def wake_up(self, tags: Iterable[Tag] | None = None) -> None: ...

    def update_weights(self, named_tensors: NamedTensors) -> int: ...
