"""Held-out prompts are chosen by what they say, and are never trained on."""

import json
import shutil
from datetime import datetime

import pytest

from rollout import RolloutError
from rollout.cli.config_tree import ConfigTree, UserConfigs
from rollout.cli.evaluate import eval_config
from rollout.cli.settings import load_config
from rollout.config import EvalConfig, TrainConfig
from rollout.controller.checkpoints import RunState
from rollout.controller.launch import prepare
from rollout.controller.run_folder import RunFolder
from rollout.controller.task import load_task
from rollout.data.examples import RowReader
from rollout.data.splits import read_sets
from rollout.engine.text import TextCodec
from rollout.models.registry import read_config
from rollout.weights.files import find_model
from tests.reliability.test_stored_runs import COMMON, RUNS, STORED
from tests.training.test_data import save

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    def write_rows(name, numbers, prompt=str, **columns):
        save(tmp_path / name, [{"question": prompt(f"Q{each}?"), "answer": 7, **columns} for each in numbers])

    return write_rows


@pytest.fixture
def start(tiny, tmp_path):
    """Starts or resumes a run, and gives the numbers of its training and validation questions."""

    def start_run(*settings, run="run"):
        job = [f"model.path={tiny(tokenizer=True)}", "data.train=rows.jsonl", "allow_changes=true"]
        config, task = prepare(load_config("train", TrainConfig, [*job, f"output_dir={run}", *settings]))
        (tmp_path / run).mkdir(exist_ok=True)
        folder = RunFolder(config, task)
        if not folder.resumed:
            with folder.checkpoints.writing(RunState(1, 0, 0, {})):
                pass
        return numbers(task.train), numbers(task.val)

    return start_run


def numbers(problems):
    texts = (problem.example.messages[-1]["content"] for problem in problems)
    return [int(text.partition("Q")[2].partition("?")[0]) for text in texts]


def chat(text):
    return [{"content": text, "role": "user"}]


def evaluated(*settings):
    return numbers(prepare(eval_config(ConfigTree("train", EvalConfig, UserConfigs()), settings))[1].val)


def test_the_choice_depends_on_no_order_repeat_or_spelling(write, start):
    write("rows.jsonl", range(40))
    train, val = start()
    assert sorted(train + val) == list(range(40)) and len(val) == 10
    write("other.csv", [*range(39, -1, -1), *range(20)], chat)
    assert start("data.train=other.csv", "seed=5", "data.system_prompt=Hi", run="other")[1] == val
    assert start("data.val_size=4", run="fewer")[1] == val[:4]


@pytest.mark.parametrize(
    ("prompt", "columns"),
    [
        (chat, {}),
        (lambda text: [{"from": "human", "value": f" {text}\n"}], {"id": 1}),
        (lambda text: [{"role": "system", "content": "Think."}, *chat(text)], {}),
        (str, {"system": "Think."}),
    ],
)
def test_a_question_is_on_one_side_however_it_is_written(write, start, prompt, columns):
    write("rows.jsonl", range(40))
    write("more.jsonl", range(20, 60), prompt, **columns)
    train, val = start("data.train=[rows.jsonl,more.jsonl]")
    assert len(val) == 20 and set(train) == set(range(60)) - set(val)
    assert start("data.val=more.jsonl", "data.val_size=5", run="other") == ([*range(20)], [*range(20, 25)])


@pytest.mark.thorough
def test_a_prompt_that_is_already_in_the_template_is_known_by_its_tokens(smollm2, write, caplog):
    model = find_model(smollm2, weights=False)
    text = TextCodec(model, read_config(model))
    write("rows.jsonl", range(8), lambda question: text.render(chat(question), {}))
    write("val.jsonl", [2, 5])
    task = load_task(
        load_config("train", TrainConfig, ["data.train=rows.jsonl", "data.val=val.jsonl"]), text, 999
    )
    assert numbers(task.train) == [0, 1, 3, 4, 6, 7]
    assert "2 training rows have the tokens of a held-out prompt" in caplog.text


def test_the_date_in_a_template_does_not_change_the_choice(tiny, write):
    write("rows.jsonl", range(40))
    config, model, tasks = (
        load_config("train", TrainConfig, ["data.train=rows.jsonl"]),
        tiny(tokenizer=True),
        [],
    )
    for day in (1, 2):
        text = TextCodec(model, read_config(model))
        text.tokenizer.chat_template = "{{ strftime_now('%d') }}" + text.tokenizer.chat_template
        tasks.append(load_task(config, text, 999, datetime(2025, 1, day)))
    assert tasks[0].val[0].prompt_ids.tolist() != tasks[1].val[0].prompt_ids.tolist()
    assert numbers(tasks[0].val) == numbers(tasks[1].val)


@pytest.mark.parametrize(("column", "has_environment"), [("system", False), ("secret", True)])
def test_rows_with_one_question_are_told_apart_by_what_else_the_model_sees(tmp_path, column, has_environment):
    save(tmp_path / "rows.jsonl", [{"prompt": "Go.", column: str(number % 8)} for number in range(16)])
    data = load_config("train", TrainConfig, ["data.train=rows.jsonl"]).data
    train, val, _ = read_sets(data, RowReader(), None, True, has_environment)
    trained, held_out = ({example.row[column] for example in sets[None]} for sets in (train, val))
    assert (len(trained), len(held_out), len(trained | held_out)) == (6, 2, 8)


def test_files_of_data_val_are_left_out_of_training(write, start, caplog):
    write("rows.jsonl", range(10))
    write("test.jsonl", range(10, 16))
    expected = [*range(10)], [10, 11]
    assert start("data.train=*.jsonl", "data.val=test.jsonl", "data.val_size=2") == expected
    assert "6 of the 16 rows of *.jsonl are held out, and so left out of training" in caplog.text
    assert start("data.train=[rows.jsonl,test.jsonl]", "data.val=test.jsonl", run="sets")[0] == [*range(10)]


def test_one_file_given_for_both_is_divided(write, start, caplog):
    write("rows.jsonl", range(40))
    train, val = start("data.val=rows.jsonl")
    assert sorted(train + val) == list(range(40)) and len(val) == 10
    assert "So 10 are held out, and the other 30 are left out of validation" in caplog.text
    write("rows.jsonl", range(44))
    assert start("data.val=rows.jsonl") == ([*train, 40, 41, 42, 43], val)
    write("rows.jsonl", [0])
    with pytest.raises(RolloutError, match="has one prompt"):
        start("data.val=rows.jsonl", run="other")


def test_no_prompt_changes_sides_whatever_happens_to_the_rows(write, start):
    write("rows.jsonl", range(40))
    train, val = start()
    write("rows.jsonl", [*val, *train[:3]])
    assert start() == (train[:3], val)
    write("rows.jsonl", [*train, *val[1:]])
    assert start() == (train, val[1:])
    write("rows.jsonl", [*range(199, -1, -1), *range(40)], chat)
    more, same = start()
    assert same == val[1:] and set(more) == set(range(200)) - set(val)
    write("rows.jsonl", range(40), system="Think.")
    assert start() == (train, val)
    write("rows.jsonl", train)
    with pytest.raises(RolloutError, match="none can be held out"):
        start()
    write("rows.jsonl", [*train, 500])
    assert start() == (train, [500])


def test_no_prompt_changes_sides_when_the_settings_do(write, start, caplog):
    write("rows.jsonl", range(40))
    train, val = start("data.val_size=6")
    assert start("data.val_size=2") == (train, val[:2])
    assert start("data.val_size=9") == (train, val)
    assert "Validating on 6 prompts of rows.jsonl, not 9" in caplog.text
    write("val.jsonl", [train[0], 100, 101])
    assert start("data.val=val.jsonl") == (train, [100, 101])
    assert "1 prompts of data.val have been among this run's training prompts" in caplog.text
    write("rows.jsonl", [*train, 100])
    assert start() == (train, [100])


def test_an_evaluation_of_a_checkpoint_takes_the_rows_that_its_run_held_out(tiny, write, start, tmp_path):
    write("rows.jsonl", range(40))
    _, val = start()
    write("rows.jsonl", range(200))
    start()
    shutil.copytree(tiny(tokenizer=True), tmp_path / "run/checkpoints/best")
    assert evaluated("model.path=run/checkpoints/best", "data.train=rows.jsonl") == val


def test_a_damaged_record_is_refused(write, start, tmp_path):
    write("rows.jsonl", range(8))
    start()
    (tmp_path / "run/run_split.json").write_text("{}")
    with pytest.raises(RolloutError, match=r"run_split\.json is damaged"):
        start()


@pytest.fixture(params=[1, 2])
def resume(request, tmp_path):
    """Opens a run that a release stored. `resume.fingerprint` is the one that it stored."""
    run = shutil.copytree(STORED / f"format-{request.param}/grpo", tmp_path / "run")
    shutil.copytree(STORED / "format-1/model", tmp_path / "model")
    shutil.copy(STORED / "format-1/rows.jsonl", tmp_path)
    settings = run / "run_config.json"
    settings.write_text(settings.read_text().replace('"/stored/', f'"{tmp_path.resolve()}/'))

    def open_run(*changes):
        config, task = prepare(
            load_config("train", TrainConfig, [*COMMON, *RUNS["grpo"], "output_dir=run", *changes])
        )
        assert RunFolder(config, task).resumed.step == 2
        return task

    open_run.version = request.param
    open_run.fingerprint = json.loads(settings.read_text())["data_fingerprint"]
    return open_run


@pytest.mark.thorough
def test_a_stored_run_keeps_the_rows_that_it_held_out(resume, write):
    before = evaluated("model.path=run/checkpoints/step-2", "data.train=rows.jsonl")
    task = resume()
    assert task.fingerprint() == resume().fingerprint() == resume.fingerprint  # of both sides, in order
    train, val = numbers(task.train), numbers(task.val)
    assert before == val
    write("rows.jsonl", [*val, *train[:2]])
    task = resume("allow_changes=true")
    assert (numbers(task.train), numbers(task.val)) == (train[:2], val)


@pytest.mark.thorough
def test_a_stored_run_keeps_them_when_it_first_resumes_with_other_rows(resume, write):
    val = evaluated("model.path=run/checkpoints/step-2", "data.train=rows.jsonl")
    write("new.jsonl", range(99, -1, -1))
    task = resume("data.train=new.jsonl", "allow_changes=true")
    assert numbers(task.val) == val and set(numbers(task.train)) == set(range(100)) - set(val)


@pytest.mark.thorough
def test_a_stored_run_reads_its_columns_as_it_did(resume, tmp_path, caplog):
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").open()]
    save(
        tmp_path / "rows.jsonl", [row | {"body": "Text.", "scan": "data:image/png;base64,AA"} for row in rows]
    )
    assert resume().fingerprint() == resume().fingerprint() == resume.fingerprint
    assert "not shown 'body', 'scan'" in caplog.text


@pytest.mark.thorough
def test_a_stored_run_takes_the_rows_of_several_files_in_the_order_that_it_did(resume, write):
    write("val_a.jsonl", [100, 101])
    write("val_b.jsonl", [200, 201])
    for _ in range(2):
        task = resume("data.val=val_*.jsonl", "data.val_size=2", "allow_changes=true")
        assert numbers(task.val) == {1: [100, 101], 2: [100, 200]}[resume.version]


@pytest.mark.thorough
def test_a_stored_run_that_trained_on_its_data_val_goes_on_with_a_warning(resume, tmp_path, caplog):
    path = tmp_path / "run/run_config.json"
    path.write_text(path.read_text().replace('"val": null', '"val": "rows.jsonl"'))
    for _ in range(2):
        task = resume("data.val=rows.jsonl", "allow_changes=true")
        assert numbers(task.train) == numbers(task.val)
    assert caplog.text.count("An earlier release trained this run on") == 2
