"""The test's own plug-in for ms-swift: a reward, a scheduler, and switches that break or report things."""

import json
import os

import torch.distributed as dist
from swift.rewards import ORM, orms
from swift.rlhf_trainers.rollout_mixin import RolloutTrainerMixin
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns

from rollout.weights.layout import SentChecksums
from tests.trainers.common import (
    appending_to,
    frozen_at_first_sync,
    frozen_weights,
    has_nested_adapters,
    letter_share,
    reporting_syncs,
)
from tests.trainers.launches import is_sharded, write_report
from trainer_adapters.swift.engine import Lifecycle


class Letters(ORM):
    def __call__(self, completions, **_):
        return [letter_share(completion) for completion in completions]


class UnevenTurns(MultiTurnScheduler):
    """Most samples of the last process take more turns, and no others do."""

    def check_finished(self, infer_request, response_choice, current_turn):
        return dist.get_rank() < dist.get_world_size() - 1 or response_choice.token_ids[0] % 4 == 0

    def step(self, infer_request, response_choice, current_turn):
        infer_request.messages.append({"role": "user", "content": "Again."})
        return {"infer_request": infer_request}


orms["letters"] = Letters
multi_turns["uneven"] = UnevenTurns

if os.environ.get("PROCESS_REPORTS"):
    nccl_setting, rollout = os.environ.get("NCCL_GRAPH_REGISTER"), RolloutTrainerMixin._colocate_rollout

    def roll_out_and_report(trainer, *arguments):
        outputs = rollout(trainer, *arguments)
        drawn = vars(trainer).setdefault("drawn", [])
        drawn.append([output.response.choices[0].token_ids for output in outputs])
        group = trainer.engine.rollout.group
        summary = {
            "drawn": drawn,
            "tensor_parallel": group.size() if group else 1,
            "sharded": is_sharded(trainer.model),
            "NCCL_GRAPH_REGISTER": nccl_setting,
        }
        write_report(trainer.args.output_dir, summary)
        return outputs

    RolloutTrainerMixin._colocate_rollout = roll_out_and_report

if folder := os.environ.get("SYNC_REPORTS"):
    SentChecksums.result = reporting_syncs(appending_to(folder))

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
