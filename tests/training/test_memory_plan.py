"""What the product chooses, for real shapes on an 80 GB card."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from rollout import RolloutError
from rollout.cli.bench import SHAPES
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.models.registry import read_config
from rollout.training.memory_plan import MemoryPlan, PassCosts

GIB = 2**30


def config_of(*settings):
    return load_config("train", TrainConfig, list(settings))


def choices(room_gib, *settings, tokens=None):
    costs = PassCosts(read_config(SHAPES["qwen3-1.7b"]), torch.bfloat16, is_fused=True, is_sharded=False)
    plan = MemoryPlan(config_of(*settings).trainer, costs, room_gib * GIB)
    batch = SimpleNamespace(input_ids=range(tokens or plan.row_tokens))
    plan.settle(batch)
    return plan.row_tokens, batch.recomputed_layers, batch.keeps_logits


def test_rows_get_shorter_before_any_layer_is_recomputed():
    assert choices(42) == (16_384, 0, True)
    assert choices(30) == (16_384, 0, False)
    assert choices(9) == (4096, 0, False)
    assert choices(math.inf) == (2048, 0, True)


def test_only_as_many_layers_are_recomputed_as_a_row_needs():
    assert 0 < choices(6)[1] < choices(3)[1] < choices(0.1)[1] == 28
    assert 0 < choices(42, tokens=33_024)[1] < 14


def test_what_the_user_sets_is_kept():
    assert choices(42, "trainer.gradient_checkpointing=true")[1] == 28
    assert choices(1, "trainer.gradient_checkpointing=false")[1] == 0
    assert choices(42, "trainer.micro_batch_tokens=100")[0] == 100


def test_a_limit_below_the_trainers_state_is_refused_at_the_start(build):
    with pytest.raises(RolloutError, match=r"trainer.memory_gib=0.001 is too little.*MiB"):
        build("trainer.memory_gib=0.001")


def test_another_trainer_class_gets_plain_values():
    trainer = config_of("trainer.class_path=mine.Trainer").trainer
    assert (trainer.micro_batch_tokens, trainer.gradient_checkpointing, trainer.offload) == (
        2048,
        False,
        True,
    )
    assert replace(config_of().trainer, class_path="mine.Trainer") == trainer
