"""The test's own plug-in for ms-swift: its reward, and the switch that turns the sync off."""

import os

from swift.rewards import ORM, orms

from tests.trainers.common import frozen_at_first_sync, letter_share
from trainer_adapters.swift.engine import Lifecycle


class Letters(ORM):
    def __call__(self, completions, **_):
        return [letter_share(completion) for completion in completions]


orms["letters"] = Letters

if os.environ.get("SYNC_OFF"):
    stale, load_weights = frozen_at_first_sync(), Lifecycle.load_weights
    Lifecycle.load_weights = lambda self, tensors: load_weights(self, stale(tensors))
