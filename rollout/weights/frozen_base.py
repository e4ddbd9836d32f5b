"""The frozen base of a LoRA run, laid out as an engine holds it, so that a trainer and an engine share it."""

import os
from contextlib import suppress
from typing import Any

import torch

from rollout.errors import RolloutError, format_bytes
from rollout.memory.cuda import CudaDriverError
from rollout.memory.shared import MemoryHandle, SharedBytes
from rollout.models.parameters import Parameters
from rollout.weights.files import initial_tensors
from rollout.weights.layout import Layout
from rollout.weights.update import WeightUpdate


class FrozenBase:
    def __init__(
        self, parameters: Parameters, dtype: torch.dtype, device: torch.device, shared: bool
    ) -> None:
        """`parameters` are those of a model built as the engine's is. They become views of `bytes`."""
        self.parameters = parameters
        self.handle: MemoryHandle | None = None
        self._layout = Layout.of(parameters, dtype)
        size = parameters.base_bytes(dtype)
        try:
            if shared:
                with suppress(CudaDriverError):  # the run says so, when it finds no handle
                    self._memory = SharedBytes(size, device)
                    self.bytes, self.handle = self._memory.bytes, self._memory.handle
            if self.handle is None:
                self.bytes = torch.empty(size, dtype=torch.uint8, device=device)
        except (MemoryError, torch.OutOfMemoryError):
            raise RolloutError(
                f"The base model needs {format_bytes(size)} on {device}, more than is free. "
                "`rollout train --dry-run` says what would fit."
            ) from None
        parameters.place(self.bytes, dtype)

    @torch.no_grad()
    def load(self, model: str | os.PathLike[str], config: Any, load_format: str) -> None:
        """With the very values that an engine would load, random ones too."""
        update = WeightUpdate(self._layout, self.parameters.targets, lambda _: None, lambda *_: 0)
        update.write_all(initial_tensors(model, config, load_format, self._layout, self.bytes.device))
        update.commit()
        if self.bytes.is_cuda:
            torch.cuda.synchronize(self.bytes.device)  # another process may read it from now on
            torch.cuda.empty_cache()
