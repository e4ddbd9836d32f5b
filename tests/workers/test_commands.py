"""The example with a user's own trainer actors, and the server's command on several workers."""

import os
import re
import signal
import sys
from pathlib import Path

import httpx
import pytest

from rollout import Engine, SamplingParams
from rollout.workers.connection import loopback_environment
from tests.agents.servers import command
from tests.jobs import run

pytestmark = pytest.mark.thorough

EXAMPLE = Path(__file__).parents[2] / "examples/own_ray_trainers.py"


def test_the_example_raises_reward_beside_fsdp_trainers(tiny, tmp_path, device):
    assert len(EXAMPLE.read_text().splitlines()) < 120
    assert re.findall(r"(?:from|import) (rollout\S*)", EXAMPLE.read_text()) == ["rollout"]
    variables = os.environ | loopback_environment(tmp_path)
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    options = ["--workers", 2 if device == "cpu" else 1, "--learning-rate", 1e-2, "--steps", 10]
    output = run([sys.executable, EXAMPLE, tiny(tokenizer=True), *options], env=variables)
    rewards, gaps = zip(*re.findall(r"reward (\S+)  log-prob gap (\S+)", output), strict=True)
    assert float(rewards[-1]) > float(rewards[0]) + 0.3, output
    assert max(map(float, gaps)) < (1e-3 if device == "cpu" else 0.15), output
    assert "shared memory" not in output


def test_serve_on_tensor_parallel_workers(tiny):
    folder = tiny(tokenizer=True)
    [group] = Engine(folder, device="cpu").generate(["a"], SamplingParams(temperature=0, max_tokens=20))
    settings = [f"model.path={folder}", "model_name=m", "workers=2", "tensor_parallel=2"]
    with command(*settings, status=128 + signal.SIGTERM) as url:
        body = {"model": "m", "prompt": "a", "temperature": 0, "max_tokens": 20}
        answer = httpx.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False).json()
    assert answer["choices"][0]["text"] == group.samples[0].text
