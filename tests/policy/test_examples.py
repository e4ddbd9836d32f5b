import math
import re
import runpy
import sys
from pathlib import Path

import pytest

import rollout
from tests.models import load_reference

pytestmark = pytest.mark.thorough
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(one_ray, monkeypatch, capsys):
    def run(name, *arguments):
        """Returns a function that gives the numbers printed after some words."""
        source = (EXAMPLES / name).read_text()
        assert len(source.splitlines()) < 80
        [names] = re.findall(r"^(?:from|import) rollout\S*(?: import )?(.*)", source, re.MULTILINE)
        assert set(names.split(", ")) <= set(rollout.__all__)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        output = capsys.readouterr().out
        print(output)
        return lambda words: [float(number) for number in re.findall(rf"{words}:? (\S+)", output)]

    return run


def test_grpo_by_hand(example, tiny):
    gaps = example("grpo.py", tiny(tokenizer=True), "--steps=2")("gap")
    assert len(gaps) == 2 and max(gaps) < 0.05


@pytest.mark.slow
def test_grpo_by_hand_raises_smollm2s_reward(example, smollm2):
    printed = example("grpo.py", smollm2)
    assert printed("after")[0] > printed("before")[0] + 0.2


def test_dpo(example, tiny, tmp_path):
    printed = example("dpo.py", tiny(tokenizer=True), "--learning-rate=1e-3", f"--output={tmp_path}")
    losses = printed("loss")
    assert losses[0] == pytest.approx(math.log(2), abs=0.01) and losses[-1] < 0.3
    assert not load_reference(tmp_path).lm_head.weight.equal(
        load_reference(tiny(tokenizer=True)).lm_head.weight
    )


def test_sft_then_rl(example, tiny):
    printed = example("sft_then_rl.py", tiny(tokenizer=True), "--steps=3", "--learning-rate=3e-3")
    assert printed("loss")[-1] < printed("loss")[0] - 1
    assert len(printed("gap")) == 3 and max(printed("gap")) < 0.05
