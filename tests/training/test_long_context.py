"""A YaRN block that is added to config.json, as Qwen's model cards say, lets the context grow."""

import json
import shutil

import pytest

from rollout import Engine, RolloutError, SamplingParams
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare
from tests.jobs import tiny_job
from tests.models import load_reference, logprob_errors, random_prompts
from tests.training.conftest import ScoredGroup


@pytest.fixture
def stretched(tiny, tmp_path):
    """Like Qwen3, it names somewhat more positions than the block's original ones."""
    folder = shutil.copytree(tiny(tokenizer=True, max_position_embeddings=40), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config["rope_scaling"] = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("implementation", ["native", "transformers"])
def test_engine_and_trainer_match_transformers_to_the_last_position(build, stretched, implementation):
    with Engine(stretched, device="cpu", max_model_len=128, implementation=implementation) as engine:
        [group] = engine.generate(random_prompts([116]), SamplingParams(n=2, max_tokens=12, ignore_eos=True))
    assert [len(sample.token_ids) for sample in group.samples] == [12, 12]
    assert logprob_errors(load_reference(stretched), [group]).max() < 1e-3
    trainer = build(f"model.path={stretched}", "engine.max_model_len=128", "trainer.micro_batch_tokens=256")
    metrics = trainer.train([ScoredGroup(group.prompt_ids, group.samples, [0.0, 1.0])])
    assert metrics["mismatch/logprob_abs_max"] < 1e-4


def test_a_job_and_its_teacher_take_the_longer_context(tiny, stretched, tmp_path):
    job = [*tiny_job(tiny, tmp_path / "rows.jsonl"), f"model.path={stretched}", "sampling.max_tokens=100"]
    job += ["algorithm=distillation", f"teacher.path={stretched}"]
    config, _ = prepare(load_config("train", TrainConfig, [*job, "engine.max_model_len=128"]))
    assert (config.engine.max_model_len, config.sampling.max_tokens) == (128, 100)
    with pytest.raises(RolloutError, match=r"max_model_len=129 .* 128 tokens.*raise the YaRN factor"):
        prepare(load_config("train", TrainConfig, [*job, "engine.max_model_len=129"]))


def test_the_context_grows_only_when_asked_and_a_refusal_says_how(tiny, stretched):
    with Engine(stretched, device="cpu") as engine:
        assert engine.max_model_len == 40
    with pytest.raises(RolloutError, match=r"context of 512 tokens.*rope_scaling.*max_position_embeddings"):
        Engine(tiny(), device="cpu", max_model_len=513)
