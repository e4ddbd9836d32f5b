"""The files of a run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from rollout.config import TrainConfig
from rollout.errors import RolloutError


class RunFolder:
    def __init__(self, config: TrainConfig) -> None:
        self.path = Path(config.output_dir)
        self.metrics_file = self.path / "metrics.jsonl"
        try:
            if self.metrics_file.exists() or (self.path / "checkpoints").exists():
                raise RolloutError(f"{self.path} already holds a run. Choose another output_dir.")
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / "run_config.json").write_text(json.dumps(asdict(config), indent=2) + "\n")
        except OSError as error:
            raise RolloutError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another output_dir."
            ) from error

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    @contextmanager
    def writing_checkpoint(self, step: int) -> Iterator[Path]:
        """The checkpoint gets its name only once it is whole."""
        partial = self.checkpoint(step).with_name(f".partial-{step}")
        partial.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.rename(self.checkpoint(step))
