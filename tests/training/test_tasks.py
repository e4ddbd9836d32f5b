import pytest

from rollout import RolloutError
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare
from rollout.rewards.built_in import gsm8k
from tests.jobs import train_on_all, write_sevens

ROWS = '{"question": "Caf\u00e9\u2028?", "answer": 12345678901234567.5}\n{"prompt": "b", "answer": "2"}\n'


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        ("48 + 24 = 72 clips.", "48+24 = <<48+24=72>>72\n#### 72", 1),
        ("#### 72 clips in 2 months", "#### 72", 1),
        ("So \\boxed{1{,}200} in 3 days", "#### 1,200", 1),
        ("It costs $1,200.00.", "1200", 1),
        ("She is left with -$5", "-5", 1),
        ("#### Step 1\nx = 4\n#### 9", "9", 1),
        ("The numbers are 3,4,5", "5", 0),
        ("Half is .5", "0.5", 1),
        ("10-5", "-5", 0),
        ("It is 72, or 73", "72", 0),
        ("It is 7.2", "72", 0),
        ("It is -72", "72", 0),
        ("No idea", "0", 0),
    ],
)
def test_gsm8k_reward(response, answer, reward):
    assert gsm8k(response, answer) == reward


def task_of(tiny, *overrides):
    return prepare(load_config("train", TrainConfig, [f"model.path={tiny(tokenizer=True)}", *overrides]))[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{oops", "not valid JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"text": "a", "answer": "1"}', "'question'.*data.prompt_key.*'text'"),
        (b'{"question": "a"}', "no answer.*data.answer_key"),
        (b'{"question": "a", "answer": "Paris"}', "needs an answer that is a number"),
        (b'{"prompt": [{"content": "a"}], "answer": "1"}', "without a role"),
        (b'{"question": "caf\xe9", "answer": "1"}', "not UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tiny, tmp_path, line, message):
    (tmp_path / "rows.jsonl").write_bytes(ROWS.encode() + line)
    with pytest.raises(RolloutError, match=f"rows.jsonl, line 3.*{message}"):
        task_of(tiny, f"data.train={tmp_path}/rows.jsonl")


def test_held_out_prompts_are_never_trained_on_and_an_epoch_covers_the_rest(tiny, tmp_path):
    path = write_sevens(tmp_path / "rows.jsonl", rows=8)
    path.write_text(path.read_text() + "\n" + path.read_text())
    task = task_of(tiny, f"data.train={path}")
    assert (len(task.train), len(task.val)) == (12, 2)
    assert not {each.example.prompt for each in task.train} & {each.example.prompt for each in task.val}
    seen = [each.example.origin for used in range(0, 25, 5) for each in task.problems_after(used, 5, seed=0)]
    assert len(set(seen[:12])) == len(set(seen[12:24])) == 12
    assert seen[:12] != seen[12:24]


def test_overlong_prompts_are_refused_or_dropped_and_counted(tiny, tmp_path, caplog):
    path = write_sevens(tmp_path / "rows.jsonl", rows=20)  # ten prompts have 5 tokens, and ten have 6
    settings = *train_on_all(path), "data.max_prompt_tokens=5"
    with pytest.raises(RolloutError, match=r"line 11: a prompt of 6 tokens.*10 of 20.*data\.overlong=drop"):
        task_of(tiny, *settings)
    task = task_of(tiny, *settings, "data.overlong=drop")
    assert [each.example.prompt for each in task.train] == [f"Q{row}?" for row in range(10)]
    assert caplog.text.count("10 of 20 are too long. They are left out.") == 1
    with pytest.raises(RolloutError, match="20 of 20"):
        task_of(tiny, *settings, "data.overlong=drop", "data.max_prompt_tokens=2")
