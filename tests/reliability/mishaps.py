"""A trainer that records what it is given, and meets the mishap that $MISHAP names."""

import json
import os
import resource
import signal
import time
from pathlib import Path

import psutil

from rollout.controller.sampler import Sampler
from rollout.training.trainer import NativeTrainer

MISHAP, _, AT_STEP = os.environ.get("MISHAP", "").partition("@")
RECORDED = ("token_ids", "loss_mask", "logprobs", "weight_versions", "advantages")


class UnluckyTrainer(NativeTrainer):
    def __init__(self, config, device):
        super().__init__(config, device)
        self.log = Path(config.output_dir, "sequences")
        self.log.mkdir(exist_ok=True)
        self.step, self.given = None, []

    def forward_backward(self, sequences, loss):
        if loss._spec.step != self.step:
            self.step, self.given = loss._spec.step, []
            self.begin_step()
        self.given += [{name: getattr(each, name).tolist() for name in RECORDED} for each in sequences]
        (self.log / str(self.step)).write_text(json.dumps(self.given))
        if MISHAP.endswith("in a long step") and str(self.step) == AT_STEP and self._has_changed:
            send_named_signal(driver().pid)
            # The step takes as long as the job lets it.
            while not self.ranks.should_stop():
                time.sleep(0.05)
        super().forward_backward(sequences, loss)

    def begin_step(self):
        if self.meets("SIGKILL", "SIGTERM"):
            driver().send_signal(signal.Signals[MISHAP])
        if self.meets("SIGINT"):  # as a terminal sends it
            os.killpg(os.getpgid(driver().pid), signal.SIGINT)
        if self.meets("crash"):
            os._exit(1)

    def save(self, folder):
        if self.meets("full disk"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        super().save(folder)
        if self.meets("SIGKILL in a save"):
            os.truncate(next(folder.glob("optimizer/*.safetensors")), 1000)
            driver().kill()

    def meets(self, *mishaps):
        return MISHAP in mishaps and str(self.step) == AT_STEP


def send_named_signal(pid):
    number = signal.Signals[MISHAP.split()[0]]
    os.kill(pid, number)
    if "group" in MISHAP:  # as `timeout` does it
        time.sleep(0.05)
        os.killpg(os.getpgid(pid), number)


def score_with_a_signal(sampler, group, version, begin_scoring=Sampler._begin_scoring):
    """At the first group that ends."""
    if str(group.first_version + 1) == AT_STEP and len(group.episodes) > 1:
        Sampler._begin_scoring = begin_scoring
        send_named_signal(os.getpid())
    return begin_scoring(sampler, group, version)


if MISHAP.endswith("in generation"):  # the driver imports this module too
    Sampler._begin_scoring = score_with_a_signal


def driver():
    return next(
        parent for parent in psutil.Process().parents() if parent.cmdline()[1:4] == ["-m", "rollout", "train"]
    )
