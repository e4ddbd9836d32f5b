"""Settings of veRL and TRL, typed here."""

import json
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout import RolloutError
from rollout.cli.settings import load_config
from rollout.config import GenerateConfig, PolicyConfig, TrainConfig, from_settings
from rollout.config.foreign_keys import PAGE
from rollout.config.keys import has_keys_under, is_known, key_types
from tests.jobs import train

DOCUMENTED = shlex.split(
    re.search(r"```sh\nrollout train (.*?)```", PAGE.read_text(), re.S)[1].replace("\\\n", "")
)
WITHOUT_KL_LOSS = [word for word in DOCUMENTED if not word.startswith("algorithm.kl_coef")]
WITHOUT_DUAL_CLIP = [word for word in DOCUMENTED if not word.startswith("algorithm.dual_clip")]
# The scripts run_qwen3_8b_fsdp.sh in these folders of veRL's examples, by the page's two tables.
TRANSLATED = {
    "grpo_trainer": DOCUMENTED,
    "ppo_trainer": [
        *WITHOUT_KL_LOSS,
        *("algorithm=ppo", "sampling.n=1", "algorithm.value_clip=0.5", "algorithm.critic_learning_rate=1e-5"),
    ],
    "rloo_trainer": [
        *DOCUMENTED,
        *("algorithm.advantage=leave_one_out", "algorithm.kl_in=reward", "algorithm.kl_estimator=k1"),
    ],
    "cispo_trainer": [
        *WITHOUT_DUAL_CLIP,
        "algorithm.loss=cispo",
        "algorithm.clip_low=1",
        "algorithm.clip_high=0.2",
    ],
    "tuning/lora": [
        *DOCUMENTED,
        *("lora.rank=64", "lora.alpha=32", "trainer.learning_rate=3e-6", "validation.at_start=false"),
        *("workers=2", "prompts_per_step=64", "algorithm.updates_per_step=2"),
    ],
}


def refusal(*words):
    with pytest.raises(RolloutError) as caught:
        load_config("train", TrainConfig, words)
    return str(caught.value)


def test_all_unknown_keys_are_named_at_once_with_what_they_are_here(tmp_path):
    (file := tmp_path / "job.yaml").write_text("actor_rollout_ref:\n  actor:\n    optim: {lr: 1e-6}\n")
    words = [
        "trainer.total_epochs=15",
        """data.train_files=['a.parquet', 'b.parquet']""",
        "actor_rollout_ref.actor.use_dynamic_bsz=True",
        "+actor_rollout_ref.ref.fsdp_config.param_offload=True",
        "data.truncation=error",
        "num_generations=4",
        "sampling.temprature=1",
        "data.shuffle=False",
    ]
    with pytest.raises(RolloutError) as caught:
        load_config("train", TrainConfig, words, file)
    first, *lines = map(str.strip, str(caught.value).splitlines())
    answers = dict(zip(lines[::2], lines[1::2], strict=True))
    assert first == "8 config keys are unknown."
    assert answers[f"'actor_rollout_ref.actor.optim.lr' in {file}"] == "From veRL: trainer.learning_rate."
    assert answers["'trainer.total_epochs'"] == "From veRL: epochs."
    assert answers["'data.train_files'"].startswith("From veRL: data.train: a file")
    together = "'actor_rollout_ref.actor.use_dynamic_bsz', 'actor_rollout_ref.ref.fsdp_config.param_offload'"
    assert answers[together].startswith("From veRL: Leave it out: micro-batches")
    assert answers["'data.truncation'"].startswith("From veRL: None: a prompt is never cut.")
    assert answers["'num_generations'"] == "From TRL: sampling.n."
    assert answers["'sampling.temprature'"] == "Did you mean sampling.temperature?"


def test_a_policy_answers_too_and_generation_offers_only_its_own_keys():
    with pytest.raises(
        RolloutError, match=r"(?s)2 config keys.*'beta'.*algorithm.kl_coef.*'lora_r'.*lora.rank"
    ):
        from_settings(PolicyConfig, {"beta": 0.04, "lora_r": 8})
    with pytest.raises(RolloutError, match=r"Did you mean sampling.temperature\?$"):
        load_config("generate", GenerateConfig, ["temperature=0.5"])


def test_a_link_in_the_table_becomes_a_path():
    assert "your own function (docs/algorithms.md#your-own" in refusal("algorithm.adv_estimator=opo")


def test_every_key_that_the_table_offers_is_ours():
    types, rows = (
        key_types(TrainConfig),
        PAGE.read_text().partition("| veRL | TRL | Here |")[2].splitlines()[2:],
    )
    theirs = {"data.train_batch_size"}
    for row in rows:
        for word in re.findall(r"`([a-z_]+\.[a-z_.]+|[a-z_.]+(?==))[`=]", row.split("|")[3]):
            assert word in theirs or is_known(word, 1, types) or has_keys_under(word, types), row


@pytest.mark.parametrize("example", TRANSLATED)
def test_verls_examples_are_valid_once_translated(example):
    config = load_config("train", TrainConfig, TRANSLATED[example])
    assert (config.epochs, config.tensor_parallel) == (15, 2)
    assert config.algorithm.has_critic == (example == "ppo_trainer")


@pytest.mark.slow
@pytest.mark.parametrize("example", TRANSLATED)
def test_verls_examples_run_on_a_tiny_model(example, tiny, tmp_path):
    """On rows as veRL's scripts for GSM8K and MATH write them. Only the sizes differ."""
    sources = {"gsm8k": "openai/gsm8k", "math": "DigitalLearningGmbH/MATH-lighteval"}
    for folder, source in sources.items():
        (tmp_path / folder).mkdir()
        for split, numbers in {"train": range(4), "test": range(4, 6)}.items():
            rows = [
                {
                    "data_source": source,
                    "prompt": [{"role": "user", "content": f"{folder}: {number} + 1?"}],
                    "ability": "math",
                    "reward_model": {"style": "rule", "ground_truth": str(number + 1)},
                    "extra_info": {"split": split, "index": number},
                }
                for number in numbers
            ]
            pq.write_table(pa.Table.from_pylist(rows), tmp_path / folder / f"{split}.parquet")
    sizes = "workers=2 epochs=2 prompts_per_step=8 sampling.max_tokens=8 data.max_prompt_tokens=100"
    local = f"model.path={tiny(tokenizer=True)}", "device=cpu", "wandb.mode=offline"
    rows = train(tmp_path / "run", *TRANSLATED[example], *sizes.split(), *local, cwd=tmp_path)
    assert rows[-1]["step"] == 2 and rows[-1]["mismatch/logprob_abs_mean"] < 1e-4
    assert ("val/reward/mean" in rows[0]) == (example != "tuning/lora")
    assert json.loads((tmp_path / "run/run_config.json").read_text())["steps"] == 2
