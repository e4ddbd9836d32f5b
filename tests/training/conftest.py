import random

import pytest
import torch
import torch.distributed as dist

from rollout import Sample
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.trainer import ScoredGroup
from tests.models import random_prompts, reference_logprobs
from trainer_adapters.native.trainer import NativeTrainer

RATE = 1e-3


@pytest.fixture
def build(tiny, device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )

    def trainer(*overrides):
        settings = [f"model.path={tiny()}", "model.dtype=float32", f"trainer.learning_rate={RATE}"]
        settings += ["sampling.max_tokens=12", "trainer.micro_batch_tokens=60", *overrides]
        return NativeTrainer(load_config("train", TrainConfig, settings), torch.device(device))

    yield trainer
    dist.destroy_process_group()


def groups_from(model, seed=0):
    rng, groups = random.Random(seed), []
    for prompt in random_prompts([1, 9, 20, 5], seed):
        responses = random_prompts([1, 12, rng.randrange(2, 12)], rng.random())
        samples = [
            Sample(each, reference_logprobs(model, prompt, each).tolist(), [0] * len(each), "", "stop")
            for each in responses
        ]
        groups.append(ScoredGroup(prompt, samples, [rng.random() for _ in samples]))
    return groups
