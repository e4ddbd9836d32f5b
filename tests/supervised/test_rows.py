"""What `algorithm=sft` learns from each shape of row."""

import csv
import json

import pytest

from rollout import RolloutError
from rollout.cli.main import main
from rollout.config import TrainConfig, from_settings
from rollout.controller.task import load_task
from rollout.engine.text import TextCodec
from rollout.models.registry import read_config
from tests.supervised.test_targets import CHAT, assistant, chat_tokenizer, runs, user

END = "<|im_end|>"
HEADER = "<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def codecs(tiny):
    folder = tiny(tokenizer=True)
    plain = TextCodec(folder, read_config(folder))
    plain.tokenizer.chat_template = None
    return {"chat": TextCodec.of_tokenizer(chat_tokenizer()), "base": plain}


@pytest.fixture
def task_of(codecs, tmp_path):
    def load(rows, settings=(), model="chat", algorithm="sft"):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        given = {"algorithm": algorithm, "data.train": tmp_path / "rows.jsonl", **dict(settings)}
        if len(rows) < 4:
            (tmp_path / "val.jsonl").write_text(json.dumps({"question": "Held out?", "answer": "1"}))
            given["data.val"] = tmp_path / "val.jsonl"
        config = from_settings(TrainConfig, given)
        return load_task(config, codecs[model], 200)

    return load


def sums(count):
    return [{"question": f"{n} + 1?", "answer": f"Add.\n#### {n + 1}"} for n in range(count)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": CHAT}, ["A1", "A2"]),
        ({"prompt": "Q1", "messages": CHAT}, ["A1", "A2"]),
        ({"messages": CHAT[:3]}, ["A1"]),
        ({"messages": CHAT, "answer": 7}, ["A1", "A2"]),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, ["A"]),
        ({"prompt": "Q", "completion": "A"}, ["A"]),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, ["A2"]),
        ({"prompt": [user("Q"), assistant("It is")], "completion": " blue."}, [" blue."]),
        ({"prompt": f"<|im_start|>user\nQ{END}\n{HEADER}", "completion": f"A{END}"}, ["A"]),
        ({"question": "Q", "answer": "Add.\n#### 7"}, ["Add.\n#### 7"]),
        ({"question": "Q", "answer": 18.0}, ["18"]),
        ({"problem": "Q", "answer": "7", "solution": "So 7."}, ["So 7."]),
        ({"question": "Q", "choices": ["x", "y"], "answer": 1}, ["B"]),
        ({"instruction": "Q", "input": "I", "output": "A", "history": [["Q0", "A0"]]}, ["A0", "A"]),
    ],
)
def test_the_targets_of_each_shape_of_row(task_of, codecs, row, expected):
    [problem] = task_of([row]).train
    texts = runs(problem.tokens, codecs["chat"].tokenizer)
    assert texts[1::2] == [text + END for text in expected]
    assert "".join(texts).count(HEADER) == "".join(texts).count("<|im_start|>user")


@pytest.mark.parametrize("model", ["chat", "base"])
def test_the_prompts_and_the_held_out_rows_are_those_of_rl(task_of, codecs, model):
    settings = {"data.system_prompt": "Brief", "sampling.max_tokens": 8}
    sft, rl = (task_of(sums(12), settings, model=model, algorithm=name) for name in ("sft", "grpo"))
    for ours, theirs in zip(sft.train + sft.val, rl.train + rl.val, strict=True):
        assert ours.prompt_ids.tolist() == theirs.prompt_ids.tolist()
        target = ours.example.answer + (END if model == "chat" else "</s>")
        assert runs(ours.tokens, codecs[model].tokenizer)[1:] == [target]
    assert (len(sft.val), sft.rewards) == (3, [])
    assert sft.context_length == max(len(each.tokens.token_ids) for each in sft.train + sft.val)


def test_no_turn_of_a_held_out_chat_is_trained_on_through_another_row(task_of):
    chats = [
        [message for turn in range(3) for message in (user(f"Q{chat}.{turn}"), assistant(f"A{chat}.{turn}"))]
        for chat in range(20)
    ]
    task = task_of([{"messages": chat[:end]} for chat in chats for end in (2, 4, 6)], {"data.val_size": 5})
    trained, held_out = (
        {each.example.messages[0]["content"] for each in side} for side in (task.train, task.val)
    )
    assert len(task.val) == 5 and trained.isdisjoint(held_out)
    assert len(task.train) == 3 * (20 - len(held_out))


def test_the_fingerprint_covers_the_targets(task_of):
    chats = [CHAT, [user("Q1"), assistant("A1", weight=0), *CHAT[2:]], [*CHAT[:3], assistant("A3")]]
    assert len({task_of([{"messages": chat, "answer": 1}]).fingerprint() for chat in chats}) == 3


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "label": "A"}, "nothing to learn from: it has no assistant's message.*'label'"),
        ({"prompt": CHAT[:3], "completion": " "}, "nothing to learn from: the assistant's reply is empty"),
        ({"prompt": "Q", "completion": "\ud83d"}, "not valid Unicode"),
        ({"prompt": "Q", "completion": "A" * 200}, r"a row of 22\d tokens is past the context length of 200"),
        ({"prompt": "Q", "completion": "A" * 10**6}, "a row of this size is past the context length of 200"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(task_of, row, cause):
    with pytest.raises(RolloutError, match=f"rows.jsonl, line 2: .*{cause}"):
        task_of([*sums(1), row])


def test_long_rows_are_dropped_only_on_request(task_of, caplog):
    rows = [*sums(1), {"prompt": "Q", "completion": "A" * 200}, {"prompt": "Q" * 50, "completion": "A"}]
    task = task_of(rows, {"data.overlong": "drop", "data.max_prompt_tokens": 40})
    assert [problem.example.prompt for problem in task.train] == ["0 + 1?"]
    assert "2 of 3 are too long. They are left out." in caplog.text


def test_the_lowest_loss_is_best():
    for metric, best_is in [("val/loss", "lowest"), ("val/chats/loss", "lowest"), ("val/pass@1", "highest")]:
        assert from_settings(TrainConfig, {"checkpoint.best": metric}).checkpoint.best_is == best_is
    with pytest.raises(RolloutError, match="The best val/loss is the lowest"):
        from_settings(TrainConfig, {"checkpoint.best": "val/loss", "checkpoint.best_is": "highest"})


@pytest.mark.thorough
def test_rollout_data_shows_the_targets(tiny, tmp_path, capsys):
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([["prompt", "completion"], ["Q", json.dumps([assistant("A")])]])
    for source, target in [(str(tmp_path / "rows.csv"), "A</s>"), ("arithmetic", "11</s>")]:
        main(["data", source, "algorithm=sft", f"model.path={tiny(tokenizer=True)}"])
        row = json.loads(capsys.readouterr().out.partition("\n")[0])
        assert (row["targets"], row["target_tokens"]) == ([target], len(target) - 3)
        assert row["text"].endswith(target)
