"""The user's own Hydra configs: folders, defaults lists and groups."""

import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from rollout.cli.main import main
from rollout.config import CONFIG_FOLDER, TrainConfig

FILES = {
    "mine": "defaults: [train, model: small, _self_, override algorithm: dapo]\nsteps: 7\nseed: 1",
    "self_first": "defaults: [train, _self_, experiment: long]\nsteps: 7\nseed: 1",
    "chained": "defaults: [mine, _self_, optional local: absent, override model: large]\nseed: 2",
    "model/small": "path: small",
    "model/large": "defaults: [small, _self_]\ndtype: float16",
    "algorithm/wide": "defaults: [dapo, _self_]\nname: wider\nclip_high: 0.5",
    "recipe/sums": "# @package _global_\ndefaults: [calculator, _self_]\ndata: {train: sums.jsonl}",
    "experiment/long": "# @package _global_\ndefaults: [override /algorithm: ppo]\nsteps: 99",
    "rates/low": "learning_rate: 1e-7",
}


def write(name, text, encoding="utf-8"):
    path = Path("conf", f"{name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding)


@pytest.fixture(autouse=True)
def conf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        write(name, text)


@pytest.fixture
def shown(capsys):
    def show(line, command="train"):
        status = main([command, *line.split(), "--show-config"])
        output = capsys.readouterr()
        assert status == 0, output.err
        return yaml.safe_load(output.out)

    return show


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("mine", "model=large algorithm=wide recipe=sums seed=3"),
        ("mine", "+experiment=long ~model algorithm=gspo"),
        ("self_first", ""),
        ("chained", "+rates@trainer=low"),
        ("train", "+experiment=long algorithm=wide +model=small"),
    ],
)
def test_the_result_is_what_hydra_itself_composes(shown, tmp_path, name, overrides):
    for folder in (CONFIG_FOLDER, "conf"):
        shutil.copytree(folder, "both", dirs_exist_ok=True)
    with initialize_config_dir(str(tmp_path / "both"), version_base="1.3"):
        composed = compose(name, overrides.split())
    expected = OmegaConf.to_container(OmegaConf.merge(asdict(TrainConfig(output_dir="run")), composed))
    assert shown(f"-cd conf -cn {name} output_dir=run {overrides}") == expected


@pytest.mark.parametrize(
    "line",
    ["-cp conf -cn chained.yaml", "--config-dir=conf --config-name=chained", "--config conf/chained.yaml"],
)
def test_each_flag_reads_a_defaults_list(shown, line):
    config = shown(line)
    assert (config["steps"], config["seed"], config["algorithm"]["name"]) == (7, 2, "dapo")
    assert config["model"] | {"path": "small", "dtype": "float16"} == config["model"]


def test_a_later_file_wins_although_both_name_our_defaults(shown):
    write("later", "defaults: [train, _self_]\nalgorithm: ppo\nseed: 5")
    config = shown("-cd conf -cn mine --config conf/later.yaml")
    assert (config["steps"], config["seed"], config["algorithm"]["name"]) == (7, 5, "ppo")
    assert shown("--config conf/later.yaml --config conf/mine.yaml")["algorithm"]["name"] == "dapo"
    assert shown("-cd conf -cn mine +experiment=long")["algorithm"]["name"] == "ppo"


@pytest.mark.parametrize(
    "defaults", ["[train, override algorithm: ppo]", "[override algorithm: ppo]", "[algorithm: ppo]"]
)
def test_a_main_config_may_have_our_name_and_need_not_include_ours(shown, defaults):
    write("train", f"defaults: {defaults}\nsteps: 3")
    config = shown("-cp conf")
    assert (config["steps"], config["algorithm"]["advantage"]) == (3, "gae")


def test_an_edited_copy_of_our_folder_replaces_it(shown):
    shutil.copytree(CONFIG_FOLDER, "conf", dirs_exist_ok=True)
    write("algorithm/dapo", "defaults: [grpo, _self_]\nclip_high: 0.4")
    config = shown("-cp conf algorithm=dapo recipe=sums")
    assert (config["steps"], config["algorithm"]["clip_high"]) == (200, 0.4)


def test_values_in_a_group_are_read_as_typed(shown):
    write("data/1.10", 'answer_key: no\r\nsystem_prompt: "\\boxed{} ${}^2$ é"\r\nval_size: 010', "utf-16")
    write("top", "# A comment.\r\n# @package _global_\r\ndefaults: [data: 1.10]", "utf-8-sig")
    data = shown("-cd conf -cn top")["data"]
    assert (data["answer_key"], data["system_prompt"], data["val_size"]) == ("no", r"\boxed{} \${}^2$ é", 10)


def test_a_group_may_hold_values_for_interpolations(shown):
    write("paths/local", "root: /data")
    config = shown("-cd conf +paths=local paths.root=/other data.train=${paths.root}/a.csv")
    assert config["data"]["train"] == "/other/a.csv"


def test_a_folder_with_a_settings_name_does_not_take_its_values(shown):
    write("reward/both", "[math, format]")
    assert shown("-cd conf reward=exact")["reward"] == ["exact"]
    assert shown("-cd conf +reward=both")["reward"] == ["math", "format"]


def test_a_shown_config_reads_back_without_the_folder(shown):
    config = shown("-cd conf algorithm=wide")
    write("shown", yaml.safe_dump(config))
    assert shown("--config conf/shown.yaml") == config


def test_an_algorithm_may_give_only_its_differences_from_grpo(shown):
    write("algorithm/x", "clip_high: 0.3")
    assert shown("-cd conf algorithm=x")["algorithm"] == shown("")["algorithm"] | {"clip_high": 0.3}


def test_eval_takes_the_users_groups_as_given_and_ours_as_defaults(shown):
    write("sizes", "defaults: [train, data: few, _self_]")
    write("data/few", "val_size: 5")
    assert shown("data.val=a.csv --config conf/sizes.yaml", "eval")["data"]["val_size"] == 5
    assert shown("data.val=a.csv --config conf/mine.yaml", "eval")["data"]["val_size"] is None


@pytest.mark.parametrize(
    ("name", "text", "line", "message"),
    [
        ("model/x", "pth: a", "+model=x", "'model.pth' in conf/model/x.yaml. Did you mean model.path?"),
        ("experiment/x", "steps: 1", "+experiment=x", "unless its first line is `# @package _global_`"),
        ("algorithm/dapo", "clip_high: 0.3", "algorithm=dapo", "is both conf/algorithm/dapo.yaml and"),
        ("x", "defaults: [_self_, train]", "-cn x", "train must be first"),
        ("x", "defaults: [x]", "-cn x", "includes itself"),
        ("x", "defaults: train", "-cn x", "defaults must be a list"),
        ("x", "defaults: [absent]", "--config conf/x.yaml", "In 'conf/x.yaml': Could not load 'absent'"),
        ("x", "defaults:\n- model: ???", "-cn x", "You must specify 'model'"),
        ("x", "hydra: {run: {dir: a}}", "-cn x", "output_dir names the folder"),
        ("x", "", "+experiment=short", "Available options in 'experiment': long"),
        ("x", "", "+experiment=long,long", "add -m"),
        ("x", "reward_options: {a: [1]}", "-cn x reward_options.a.b=1", "Bad value for reward_options.a.b"),
        ("x", "", "experiment=long", "use +experiment=long"),
        ("x", "", "-cn absent", "Cannot find absent.yaml"),
        ("x", "", "-cd conf/x.yaml", "must be a folder"),
    ],
)
def test_a_mistake_is_named(capsys, name, text, line, message):
    write(name, text)
    assert main(["train", "-cd", "conf", *line.split(), "--show-config"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "key", ["algorithm.options", "episodes.options", "reward_options", "data.chat_template_options"]
)
def test_free_form_values_nest_and_merge(shown, key):
    needs = "algorithm.loss=mine.py:loss episodes.environment=mine.py:Game reward=mine.py:score"
    write("free", f"{key}:\n  score: {{a: {{rate: 1e-6, kept: [1, {{b: no}}]}}, v1.5: x}}")
    config = shown(
        f"--config conf/free.yaml {needs} {key}.score.a.rate=2 {key}.score.c={{d:{{e.f:[3]}},g:{{}}}}"
    )
    for name in key.split("."):
        config = config[name]
    expected = {"a": {"rate": 2, "kept": [1, {"b": False}]}, "v1.5": "x", "c": {"d": {"e.f": [3]}, "g": {}}}
    assert config == {"score": expected}


def test_a_file_that_once_replaced_our_defaults_is_read_or_refused(capsys):
    write("shared/rows", "# @package _global_\ndata: {overlong: drop}")
    command = ["train", "-cp", "conf", "-cn", "mine", "--show-config"]
    assert main(command) == 2
    assert "Nothing reads conf/shared/rows.yaml" in capsys.readouterr().err
    write("mine", "defaults: [train, /shared/rows, _self_]")
    assert main(command) == 0
    assert "overlong: drop" in capsys.readouterr().out
