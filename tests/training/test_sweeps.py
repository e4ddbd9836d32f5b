"""`--multirun`: its grammar, its checks, and how it ends and goes on."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from rollout import RolloutError
from rollout.cli import sweep
from rollout.cli.main import main
from rollout.controller.launch import prepare
from rollout.controller.record import Record
from rollout.tracking.logs import RunLogs, replace_file
from tests.jobs import read_metrics, tiny_job

REWARD = """
from pathlib import Path

def compute_score(completions, trainer_state, **_):
    if Path("broken").exists() and trainer_state.global_step == 1:
        raise ValueError("not yet")
    return [len(text) for text in completions]
"""


@pytest.fixture
def job(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [*tiny_job(tiny, tmp_path / "rows.jsonl"), "device=cpu", "scoring.workers=1", "output_dir=all"]


@pytest.fixture
def started(monkeypatch):
    """The configs that reach training, which is left out."""
    configs = []
    monkeypatch.setattr(sweep, "train", configs.append)
    return configs


def outcomes(folder):
    return {run["folder"]: run["outcome"] for run in json.loads((folder / "sweep.json").read_text())["runs"]}


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        ("seed", "3, 010", [3, 10]),
        ("seed", "range(1,6,2)", [1, 3, 5]),
        ("seed", "sort(2,1)", [1, 2]),
        ("trainer.weight_decay", "range(0,0.3,0.1)", [0, 0.1, 0.2]),
        ("trainer.betas", "[0.9,0.95],[0.8,0.9]", [[0.9, 0.95], [0.8, 0.9]]),
        ("trainer.betas", "[0.9,0.95]", [[0.9, 0.95]]),
        ("sampling.stop", r'[</a>,"],"],[\n]', [["</a>", "],"], ["\n"]]),
        ("data.answer_key", "choice(1.10,no)", ["1.10", "no"]),
        ("data.train", r"année (1,2).csv,a\,b.csv", ["année (1,2).csv", "a,b.csv"]),
        ("data.system_prompt", "Don't,'Be brief, please',null", ["Don't", "Be brief, please", None]),
        ("data.chat_template_options", "{a:1,b:2},{}", [{"a": 1, "b": 2}, {}]),
        ("output_dir", "${oc.env:NOT_SET_ANYWHERE,a}", ["a"]),
    ],
)
def test_hydras_grammar_gives_each_value_as_typed(capsys, key, typed, expected):
    assert main(["train", "-m", f"{key}={typed}", "--show-config"]) == 0
    values = list(yaml.safe_load_all(capsys.readouterr().out))
    for name in key.split("."):
        values = [value[name] for value in values]
    assert values == expected


def test_every_combination_gets_a_folder_that_is_named_after_it(job, started, tmp_path):
    assert main(["train", "--multirun", *job[:-1], "seed=1,2", "algorithm=glob(*ppo,exclude=d*)"]) == 0
    [folder] = (tmp_path / "outputs").iterdir()
    assert [(config.seed, config.algorithm.name, config.output_dir) for config in started] == [
        (seed, "ppo", f"{folder}/algorithm=ppo+seed={seed}") for seed in (1, 2)
    ]
    assert main(["train", "-m", *job, "data.system_prompt=../a,..?a"]) == 0
    assert len([name for name in outcomes(tmp_path / "all") if "/" not in name]) == 2
    assert main(["train", "-m", *job, "seed=1,2", "output_dir=own/${seed}"]) == 0
    assert list(outcomes(tmp_path / "own")) == ["1", "2"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("steps=1,0", "With steps=0: steps must be"),
        ("reward=exact,absent.py", "With reward=absent.py: "),
        ("sampling.top_k=1,1", "each once"),
        ("seed=range(0)", "one or more values"),
        ("seed=1,", "empty value"),
        ("seed=1,2 seed=3", "given again"),
        ("seed=range(a)", "Cannot read the sweep"),
        ("seed=interval(0,1)", "no list of values"),
        ("seed=range(1000000000)", "at most 1000 runs"),
    ],
)
def test_no_run_starts_unless_all_are_sound(job, started, capsys, tmp_path, words, message):
    assert main(["train", "-m", *job, *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not started and not (tmp_path / "all").exists()


def test_a_signal_that_comes_too_late_to_stop_a_run_stops_the_sweep(job, monkeypatch, tmp_path, capsys):
    def train(_):
        with sweep.StopSignals() as signals:
            signals.defer()
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(sweep, "train", train)
    assert main(["train", "-m", *job, "seed=1,2"]) == 128 + signal.SIGTERM
    assert outcomes(tmp_path / "all") == {"seed=1": "finished", "seed=2": "not reached"}
    assert (
        f"To resume the sweep, run the same command with output_dir={tmp_path}/all" in capsys.readouterr().err
    )


def test_a_failed_run_does_not_end_the_sweep(job, monkeypatch, tmp_path, capsys):
    def train(config):
        if config.seed < 3:
            raise RolloutError("It diverged.") if config.seed == 1 else KeyError("a bug")

    monkeypatch.setattr(sweep, "train", train)
    assert main(["train", "-m", *job, "seed=1,2,3"]) == 2
    output = capsys.readouterr()
    assert (
        "failed       seed=1: It diverged.\nfailed       seed=2: KeyError('a bug')\nfinished " in output.out
    )
    assert "Traceback" in output.err and "2 of 3 runs failed: seed=1, seed=2." in output.err
    assert "It diverged." in (tmp_path / "all/report.html").read_text()


@pytest.mark.thorough
def test_the_same_command_resumes_a_sweep(job, tmp_path, capsys):
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "broken").touch()
    command = ["train", "-m", *job, "reward=reward.py", "scoring.on_failure=stop", "steps=choice(2)"]
    assert main(command) == 2
    errors = capsys.readouterr().err
    assert "1 of 1 runs failed: steps=2." in errors
    assert f"output_dir={tmp_path}/all/" not in errors
    assert outcomes(tmp_path / "all") == {"steps=2": "failed"}
    assert "not yet" in (tmp_path / "all/report.html").read_text()

    (tmp_path / "broken").unlink()
    assert main([*command, "seed=1"]) == 2
    assert "No run was started" in capsys.readouterr().err
    assert main(command) == 0
    assert "Resuming after step 1" in capsys.readouterr().out
    assert main(command) == 0
    assert "This run has finished" in capsys.readouterr().out
    assert [row["step"] for row in read_metrics(tmp_path / "all/steps=2")] == [0, 1, 2]
    assert "not yet" not in (tmp_path / "all/report.html").read_text()


def test_an_eval_is_done_again_when_its_files_have_changed(job, tiny, tmp_path, monkeypatch, capsys):
    def evaluate(config):
        logs, record = RunLogs(Path(config.output_dir)), Record.of_job(*prepare(config))
        replace_file(logs.folder / "eval_config.json", json.dumps(record.content))
        logs.metrics.append({"step": 0, "val/reward/mean": next(results)})

    results, run = iter([0.1, 0.2, 0.3]), tmp_path / "all/seed=0"
    monkeypatch.setattr(sweep, "evaluate", evaluate)
    model = shutil.copytree(tiny(tokenizer=True), tmp_path / "model")
    command = ["eval", "-m", *job, "model.path=model", "reward=reward.py", "seed=choice(0)"]
    for source in (REWARD, REWARD, f"{REWARD}\nMENDED = True"):
        (tmp_path / "reward.py").write_text(source)
        assert main(command) == 0
    shutil.copy(tiny(tokenizer=True, seed=1) / "model.safetensors", model)
    assert main(command) == 0
    kept = [read_metrics(folder) for folder in (run / "earlier-1", run / "earlier-2", run)]
    assert kept == [[{"step": 0, "val/reward/mean": value}] for value in (0.1, 0.2, 0.3)]
    assert "again, as the code of reward.py:compute_score has changed" in capsys.readouterr().out


@pytest.mark.thorough
def test_an_eval_sweep_keeps_results_only_for_the_same_settings(job, tmp_path, capsys):
    command = ["eval", "-m", *job, "validation.n=choice(2)"]
    assert main(command) == 0
    [row] = read_metrics(tmp_path / "all/validation.n=2")
    assert main(command) == 0
    assert read_metrics(tmp_path / "all/validation.n=2") == [row]
    assert "val/pass@2" in (tmp_path / "all/report.html").read_text()
    assert main([*command, "validation.top_p=0.5"]) == 2
    assert "validation.top_p was None and is now 0.5" in capsys.readouterr().err
