"""A trainer that records what it is given, and meets the mishap that $MISHAP names."""

import json
import os
import resource
import signal
from dataclasses import asdict
from pathlib import Path

import psutil

from trainer_adapters.native.trainer import NativeTrainer


class UnluckyTrainer(NativeTrainer):
    def __init__(self, config, device):
        super().__init__(config, device)
        self.log = Path(config.output_dir, "groups")
        self.log.mkdir(exist_ok=True)
        self.mishap, _, self.at_step = os.environ.get("MISHAP", "").partition("@")

    def train(self, groups):
        self.step = groups[0].samples[0].weight_versions[0] + 1
        (self.log / str(self.step)).write_text(json.dumps([asdict(group) for group in groups]))
        if self.meets("SIGKILL", "SIGTERM"):
            driver().send_signal(signal.Signals[self.mishap])
        if self.meets("SIGINT"):  # as a terminal sends it
            os.killpg(os.getpgid(driver().pid), signal.SIGINT)
        if self.meets("crash"):
            os._exit(1)
        return super().train(groups)

    def save(self, folder):
        if self.meets("full disk"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        super().save(folder)
        if self.meets("SIGKILL in a save"):
            os.truncate(folder / "optimizer/exp_avg_sq.safetensors", 1000)
            driver().kill()

    def meets(self, *mishaps):
        return self.mishap in mishaps and str(self.step) == self.at_step


def driver():
    return next(
        parent for parent in psutil.Process().parents() if parent.cmdline()[1:4] == ["-m", "rollout", "train"]
    )
