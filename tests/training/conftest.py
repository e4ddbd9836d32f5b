import random

import pytest
import torch
import torch.distributed as dist

from rollout import Sample
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.training import networks
from rollout.training.interface import ScoredGroup
from rollout.training.trainer import NativeTrainer
from tests.models import random_prompts, reference_logprobs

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


@pytest.fixture
def fused_dtype(device, monkeypatch):
    """On a CPU the fused kernels are interpreted, in float32."""
    if device == "cuda":
        return "bfloat16"
    if torch.cuda.is_available():
        pytest.skip("kernels are interpreted only where there is no GPU")
    fuse_on_the_cpu(monkeypatch)
    return "float32"


def fuse_on_the_cpu(monkeypatch):
    monkeypatch.setattr(networks, "choose_layers", lambda *_: (True, ""))
    interpret_products(monkeypatch)


def interpret_products(monkeypatch):
    for name in ("mm", "addmm"):  # only CUDA's take an out_dtype
        plain = getattr(torch, name)
        monkeypatch.setattr(
            torch, name, lambda *given, plain=plain, out_dtype=None, **rest: plain(*given, **rest)
        )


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
