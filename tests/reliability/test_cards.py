"""A GPU, or software for it, that cannot work is refused with the remedy, before anything is loaded."""

import os

import pytest
import ray
import torch

from rollout import Engine, RolloutError
from rollout.ops import requirements
from rollout.workers.actors import Actor
from rollout.workers.calls import Actors, Deadline
from rollout.workers.connection import ray_connection
from rollout.workers.placement import reserve
from tests.cards import CARDS, report_card
from tests.reliability.live import send_by_value

T4 = CARDS[80]._replace(capability=(7, 5))
CUDA_13_BUILD = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


class Accepted(Exception):
    pass


@pytest.fixture
def start_on(monkeypatch, tmp_path, tiny):
    """It stops where the engine would begin to load."""

    def accept(*_):
        raise Accepted

    def start(card, nvcc="13.0", triton="3.8.0", torch_build=CUDA_13_BUILD, model="qwen3", **options):
        report_card(monkeypatch, card, name="GPU", total_memory=24 * 2**30)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: torch_build)
        monkeypatch.setattr(requirements, "version", lambda _: triton)
        monkeypatch.setattr("rollout.engine.engine.initial_tensors", accept)
        program = tmp_path / "bin/nvcc"
        program.parent.mkdir()
        program.write_text(f"#!/bin/sh\necho 'Copyright 2005-2025\nCuda tools, release {nvcc}, V{nvcc}.131'")
        program.chmod(0o755)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        Engine(tiny(model), device="cuda:0", **options)

    return start


@pytest.mark.parametrize(
    ("card", "circumstances", "message"),
    [
        (T4, {}, r"compute capability 7.5\) is older than Ampere.*backend='reference' and dtype='float16'"),
        (T4, {"backend": "triton", "dtype": "float16"}, "older than Ampere"),
        (T4, {"backend": "reference"}, "older than Ampere"),
        (CARDS[86], {"kv_cache_dtype": "fp8"}, "FP8 needs an Ada"),
        (CARDS[120], {"nvcc": "12.4"}, "needs CUDA 12.8 or later.*from CUDA 12.4.*backend='triton'"),
        (CARDS[100], {"nvcc": "12.6"}, "needs CUDA 12.8 or later"),
        (CARDS[120]._replace(capability=(12, 1)), {"nvcc": "12.8"}, "needs CUDA 12.9 or later"),
        (CARDS[120], {"torch_build": ["sm_80", "sm_90a"]}, "has no kernels for.*only for sm_80, sm_90a"),
        (CARDS[100], {"triton": "3.6.0", "model": "qwen3_5"}, "Triton 3.6.0 miscompiles.*3.7.1 or later"),
        (CARDS[120], {"triton": "3.7.0", "model": "qwen3_next", "backend": "triton"}, "miscompiles"),
    ],
)
def test_refused(start_on, card, circumstances, message):
    with pytest.raises(RolloutError, match=message):
        start_on(card, **circumstances)


@pytest.mark.parametrize(
    ("card", "circumstances"),
    [
        (T4, {"backend": "reference", "dtype": "float16"}),
        (CARDS[89], {"nvcc": "12.4", "triton": "3.6.0", "model": "qwen3_5", "kv_cache_dtype": "fp8"}),
        (CARDS[120], {"nvcc": "12.8", "triton": "3.6.0"}),
        (CARDS[120], {"nvcc": "12.4", "backend": "triton"}),
        (CARDS[120], {"nvcc": "12.4", "model": "gemma3"}),  # none of its layers is FlashInfer's
        (CARDS[120], {"torch_build": ["sm_80", "compute_90"]}),
        (CARDS[100], {"triton": "3.7.1", "model": "qwen3_5"}),
    ],
)
def test_accepted(start_on, card, circumstances):
    with pytest.raises(Accepted):
        start_on(card, **circumstances)


@pytest.mark.thorough
def test_each_actor_sees_only_its_own_gpu_though_the_cluster_hides_none(monkeypatch):
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    with ray_connection(None, workers=2):
        assert ray.cluster_resources()["GPU"] == 2
        bundles = reserve(workers=2, tensor_parallel=1, device="cuda")
        actors = Actors([bundles.start_actor(Actor, rank) for rank in range(2)], Deadline(300, ""), "Actor")
        seen = actors.call(lambda _: os.environ["CUDA_VISIBLE_DEVICES"])
    assert sorted(seen.values()) == ["3", "5"]


send_by_value(__name__)
