"""What images add to the engine's steps: their features in a prefill, and shifted rotations after it."""

from dataclasses import replace

import torch

from rollout.images.layout import ImageRow
from rollout.memory.device_memory import DeviceMemory
from rollout.models.interface import Step
from rollout.models.vision.tower import Tower
from rollout.ops.backend import stage
from rollout.ops.batches import DecodeBatch


class ImageSteps:
    def __init__(self, tower: Tower, memory: DeviceMemory, rows: int) -> None:
        self._tower = tower
        memory.resident(lambda: [*tower.module.buffers(), *tower.features.values()])
        self._shifts = None
        if tower.processor.family.sections is not None:
            self._shifts = memory.discarded("rotary shifts", [rows], torch.int32)

    def prefill_step(self, step: Step, row: ImageRow) -> Step:
        inputs, rows = self._tower.inputs(row), None
        if inputs.rotary_table is not None:
            rows = torch.arange(len(step.positions), dtype=torch.int32, device=step.positions.device)
        return replace(step, images=inputs, rotary_rows=rows)

    def write(self, batch: DecodeBatch) -> None:
        if self._shifts is not None and batch.rotary_shifts is not None:
            shifts = stage(batch.rotary_shifts, self._shifts.device)
            self._shifts[: len(batch)].copy_(shifts, non_blocking=True)

    def decode_step(self, step: Step, owners: torch.Tensor) -> Step:
        """Padding is at position 0, and has the first row's shift."""
        if self._shifts is None:
            return step
        return replace(step, rotary_rows=(step.positions + self._shifts[owners]).clamp_(min=0))

    def forget_features(self) -> None:
        self._tower.features = {}
