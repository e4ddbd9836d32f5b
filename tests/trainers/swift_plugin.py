"""The test's own plug-in for ms-swift: its reward, and the switch that turns the sync off."""

import json
import os

from swift.rewards import ORM, orms
from swift.rlhf_trainers.rollout_mixin import RolloutTrainerMixin

from tests.trainers.common import frozen_at_first_sync, frozen_weights, has_nested_adapters, letter_share
from trainer_adapters.swift.engine import Lifecycle


class Letters(ORM):
    def __call__(self, completions, **_):
        return [letter_share(completion) for completion in completions]


orms["letters"] = Letters

if os.environ.get("SYNC_OFF"):
    stale, load_weights = frozen_at_first_sync(), Lifecycle.load_weights
    Lifecycle.load_weights = lambda self, tensors: load_weights(self, stale(tensors))

if report := os.environ.get("BASE_REPORT"):
    sync, first = RolloutTrainerMixin._move_model_to_vllm, {}

    def sync_and_report(trainer, *arguments, **keywords):
        assert has_nested_adapters(trainer.model)
        if not first:
            first.update(frozen_weights(trainer.model))
        sync(trainer, *arguments, **keywords)
        moved = [
            name for name, weight in frozen_weights(trainer.model).items() if not weight.equal(first[name])
        ]
        with open(report, "a") as file:
            print(json.dumps(moved), file=file)

    RolloutTrainerMixin._move_model_to_vllm = sync_and_report
