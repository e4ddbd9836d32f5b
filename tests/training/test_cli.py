import json

import pytest

from rollout import RolloutError
from rollout.cli.main import main
from rollout.cli.settings import load_config
from rollout.config import CONFIG_FOLDER, TrainConfig
from rollout.controller import launch


@pytest.fixture
def refusal(tiny, tmp_path, capsys, monkeypatch):
    """The message with which `rollout train` stops, which must come before any worker starts."""
    monkeypatch.setattr(launch, "start_job", lambda *_: pytest.fail("the workers were started"))
    monkeypatch.chdir(tmp_path)
    model = tiny(tokenizer=True)

    def refuse(*overrides):
        capsys.readouterr()
        assert main(["train", f"model.path={model}", *overrides]) == 2
        [message] = capsys.readouterr().err.splitlines()
        return message

    return refuse


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("trainer.lerning_rate=1", "Did you mean trainer.learning_rate?"),
        ("+stepz=1", "Did you mean steps?"),
        ("temperature=1", "Did you mean sampling.temperature?"),
        ("model=x", "model.path"),
        ("steps=many", "steps"),
        ("steps=0", "steps must be an integer of at least 1"),
        ("steps", "KEY=VALUE"),
        ("algorithm=dpo", "grpo"),
        ("recipe=qwen3_1.7b_gsm8k", "needs a value for data.train"),
        ("reward=bleu", "gsm8k"),
        ("reward=absent.py:score", "absent.py: No such file"),
        ("reward_weights=[1,2]", "1 rewards and 2 reward_weights"),
        ("scoring.on_failure=zero", "unless lowest, skip or stop"),
        ("algorithm.gamma=0.9", "Set algorithm=ppo"),
        ("lora.alpha=8", "need lora.rank"),
        ("wandb.mode=offline", "wandb.project"),
        ("sampling.n=1", "sampling.n to 2"),
        ("sampling.top_p=2", "top_p"),
        ("workers=9", "prompts_per_step"),
        ("data.train=absent.jsonl", "absent.jsonl: No such file"),
        ("model.path=./absent", "absent does not exist"),
        ("sampling.max_tokens=500", "pass the context length of 512"),
        ("engine.max_model_len=20", "pass the context length of 20"),
        ("engine.kv_cache_tokens=16", "Too little KV memory"),
        ("trainer.class_path=absent.Trainer", "cannot be imported"),
        ("output_dir=/dev/null/run", "Choose another output_dir"),
        ("output_dir=runtime_resources/working_dir_files/_ray_pkg_0/run", "deleted after the job"),
        ("--config=absent.yaml", "absent.yaml"),
    ],
)
def test_bad_settings_get_one_clear_line(refusal, override, expected):
    assert expected in refusal(override)


def test_an_unsupported_architecture(refusal, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bloom"}')
    assert "Unsupported architecture 'bloom'" in refusal(f"model.path={tmp_path}")


def test_an_earlier_run_is_not_overwritten(refusal, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("precious")
    assert "already holds a run" in refusal(f"output_dir={tmp_path}")
    assert (tmp_path / "metrics.jsonl").read_text() == "precious"


@pytest.mark.parametrize("recipe", sorted(path.stem for path in (CONFIG_FOLDER / "recipe").iterdir()))
def test_overrides_win_over_a_file_and_a_file_over_a_recipe(recipe, tmp_path):
    (tmp_path / "mine.yaml").write_text("steps: 7\nseed: 7\ndata: {train: rows.jsonl}\n")
    overrides = ["seed=8", f"recipe={recipe}", "data.chat_template_options.style=terse"]
    config = load_config("train", TrainConfig, overrides, tmp_path / "mine.yaml")
    assert (config.steps, config.seed, config.data.train) == (7, 8, "rows.jsonl")
    assert config.data.chat_template_options["style"] == "terse"
    if not recipe.startswith("smol"):
        assert config.model.path == "Qwen/Qwen3-1.7B"
        assert config.data.chat_template_options["enable_thinking"] == ("thinking" in recipe)


def test_an_algorithm_can_be_named_in_any_way_and_a_shown_config_reads_back(tmp_path, capsys):
    assert main(["train", "algorithm=ppo", "output_dir=run", "--show-config"]) == 0
    (tmp_path / "shown.yaml").write_text(capsys.readouterr().out)
    (tmp_path / "short.yaml").write_text("algorithm: ppo\noutput_dir: run")
    expected = load_config("train", TrainConfig, ["algorithm.name=ppo", "output_dir=run"])
    assert expected.algorithm.has_critic
    for name in ("shown.yaml", "short.yaml"):
        assert load_config("train", TrainConfig, [], tmp_path / name) == expected
    with pytest.raises(RolloutError, match="both ppo and dapo"):
        load_config("train", TrainConfig, ["algorithm=dapo"], tmp_path / "shown.yaml")


def test_generate_prints_json_or_harmless_text(tiny, capsys):
    settings = [
        f"model.path={tiny(tokenizer=True)}",
        "device=cpu",
        "sampling.n=2",
        "sampling.max_tokens=40",
        "seed=0",
    ]
    assert main(["generate", "one, two?", *settings, "--json", "--prompt", "x=1"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["prompt"], len(row["samples"])) for row in rows] == [("one, two?", 2), ("x=1", 2)]

    assert main(["generate", "\x1b[2J[bold]", *settings]) == 0
    output = capsys.readouterr().out
    assert "\\x1b[2J[bold]" in output
    assert "\x1b" not in output
