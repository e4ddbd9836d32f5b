"""Runs other GPU tests as an RTX 4090 would: in 99 KB of shared memory, without Hopper's instructions."""

import sys
from pathlib import Path

import pytest
import torch

from tests.jobs import run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "test",
    [
        "gpu/test_architectures.py::test_wide_heads_are_accurate",
        "training/test_gradients.py::test_fused_layers",
    ],
)
def test_on_an_ada(test):
    if torch.cuda.get_device_capability() <= (8, 9):
        pytest.skip("this GPU runs those tests as it is")
    output = run([sys.executable, "-m", "pytest", "--card=89", "-m", "gpu", Path(__file__).parents[1] / test])
    assert "skipped" not in output
