"""The examples on real weights, where the engine computes in bf16 and the master weights are fp32."""

import os
import re
import sys
from pathlib import Path
from statistics import median

import pytest

from rollout.workers.connection import loopback_environment
from tests.jobs import run

pytestmark = pytest.mark.gpu
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("example", ["own_training_loop.py", "own_ray_trainers.py"])
def test_the_trainer_does_not_drift_from_the_engine(smollm2, tmp_path, example):
    variables = os.environ | loopback_environment(tmp_path)
    output = run([sys.executable, EXAMPLES / example, smollm2], env=variables)
    print(output)
    gaps = [float(gap) for gap in re.findall(r"log-prob gap (\S+)", output)]
    assert len(gaps) >= 5
    assert median(gaps) < 0.15  # each is the worst sample's, which may be only a few tokens long
