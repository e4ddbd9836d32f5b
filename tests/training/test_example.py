import os
import re
import sys
from pathlib import Path

import pytest

from tests.jobs import run


@pytest.mark.thorough
def test_the_example_loop_keeps_the_engine_in_step_with_its_model(tiny):
    example = Path(__file__).parents[2] / "examples/own_training_loop.py"
    output = run(
        [sys.executable, example, tiny(tokenizer=True)], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    gaps = [float(gap) for gap in re.findall(r"log-prob gap (\S+)", output)]
    assert len(gaps) == 5
    assert max(gaps) < 1e-3
