"""Epochs, the order of rows, and leaving out solved prompts: the real collector on a real engine."""

import json
from collections import Counter

import pytest

from rollout import Engine, RolloutError, SamplingParams
from rollout.cli.config_files import config_yaml
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.collector import Collector
from rollout.controller.job import Job
from rollout.controller.launch import prepare
from rollout.controller.reinforcement import Reinforcement
from rollout.controller.sampler import Sampler
from rollout.rewards.scoring import start_scoring
from rollout.tracking.logs import RunLogs
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.tracker import Tracker
from tests.jobs import ROLLOUT, read_metrics, run, train_on_all, write_sevens

EASY, HARD = 4, 4


class OneWorker(Engine):
    def submit(self, *arguments, affinity=None, **options):
        return super().submit(*arguments, **options)

    def step(self, run_ahead=False):
        return super().step()


@pytest.fixture(scope="module")
def engine(tiny):
    return OneWorker(
        tiny(tokenizer=True), device="cpu", dtype="float32", max_model_len=64, kv_cache_tokens=4096
    )


@pytest.fixture(scope="module")
def settings(tiny, engine, tmp_path_factory):
    """An easy row's answer is the model's likeliest token, and a hard row's is never given."""
    prompts = [f"Q{number}?" for number in range(60)]
    greedy = SamplingParams(max_tokens=1, temperature=0)
    groups = engine.generate([[{"role": "user", "content": prompt}] for prompt in prompts], greedy)
    replies = {prompt: group.samples[0].text for prompt, group in zip(prompts, groups, strict=True)}
    easy = [prompt for prompt, text in replies.items() if text.isascii() and text.isalnum()][:EASY]
    rows = [{"prompt": prompt, "answer": replies[prompt], "id": "easy"} for prompt in easy]
    rows += [{"prompt": f"Hard {number}?", "answer": "never", "id": "hard"} for number in range(HARD)]
    assert len(rows) == EASY + HARD
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return [
        *(f"model.path={tiny(tokenizer=True)}", *train_on_all(path), "reward=exact", "steps=100"),
        *("sampling.max_tokens=1", "sampling.n=2", "sampling.top_k=1", "prompts_per_step=4"),
    ]


def job_of(settings, folder):
    config, task = prepare(load_config("train", TrainConfig, [*settings, f"output_dir={folder}"]))
    with start_scoring(config, task) as scoring:  # these rewards need no processes
        job = Job(config, task, None, scoring, None, lambda: None)
    return job, Tracker(RunLogs(folder), ProgressDisplay(config.steps, quiet=True))


class Run:
    """The weights stay as they are."""

    def __init__(self, engine, settings, folder):
        job, self.tracker = job_of(settings, folder)
        sampler = Sampler(job, lambda: engine, self.tracker)
        self.collector = Collector(job.config, job.task, sampler, self.tracker)

    def step(self, step):
        self.collector.next_batch(step)
        drawn = [
            (number, group.problem.example.row["id"], [episode.text for episode in group.episodes])
            for number, group in self.collector.drawn.items()
        ]
        self.collector.mark_trained(step)
        return drawn


def test_a_solved_prompt_is_left_out_and_tried_again_ten_epochs_later(engine, settings, tmp_path, caplog):
    job = Run(engine, [*settings, "data.drop_solved=true", "data.shuffle=false"], tmp_path)
    drawn = [each for step in range(1, 15) for each in job.step(step)]
    epochs = {
        kind: Counter(number // 8 for number, own, _ in drawn if own == kind) for kind in ("easy", "hard")
    }
    assert epochs == {"easy": {0: EASY, 10: EASY}, "hard": dict.fromkeys(range(12), HARD)}
    metrics = job.tracker.results()
    assert [metrics[f"data/{key}"] for key in ("epoch", "solved_fraction", "skipped_prompts")] == [12, 0.5, 4]
    assert "not solved" not in caplog.text


def test_a_run_goes_on_when_every_prompt_is_solved_and_says_so_once(engine, settings, tmp_path, caplog):
    job = Run(engine, [*settings, "data.drop_solved=true", "validation.pass_threshold=0"], tmp_path)
    epochs = [{number // 8 for number, *_ in job.step(step)} for step in range(1, 6)]
    assert epochs == [{0}, {0}, {10}, {10}, {20}]
    assert caplog.text.count("Only 0 of 8 prompts are not solved") == 1


DYNAMIC = ["algorithm.dynamic_sampling=true", "algorithm.max_sampling_rounds=2"]


@pytest.mark.parametrize("more", [[], ["partial.extra_prompts=3", *DYNAMIC]])
def test_a_resumed_run_leaves_out_the_same_prompts(engine, settings, tmp_path, more):
    settings = [*settings, "data.drop_solved=true", "sampling.top_k=2", *more]
    unbroken, broken, resumed = (Run(engine, settings, tmp_path) for _ in range(3))
    expected = [unbroken.step(step) for step in range(1, 9)]
    for step in range(1, 5):
        broken.step(step)
    assert broken.tracker.results()["data/solved_fraction"] > 0
    broken.collector.next_batch(5)  # a step that fails leaves no trace in what is saved
    broken.collector.save(tmp_path)
    resumed.collector.load(tmp_path, broken.collector.prompts_used, with_open_groups=True)
    assert [resumed.step(step) for step in range(5, 9)] == expected[4:]


def test_a_lost_record_of_solved_prompts_is_refused_unless_the_setting_is_new(engine, settings, tmp_path):
    collector = Run(engine, [*settings, "data.drop_solved=true"], tmp_path).collector
    collector.load(tmp_path, 8, with_open_groups=False)
    with pytest.raises(RolloutError, match=r"solved_prompts\.json is damaged"):
        collector.load(tmp_path, 8, with_open_groups=True)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["algorithm=sft"], "Supervised training would ignore data.drop_solved"),
        (["reward=[gsm8k,exact]"], "data.drop_solved needs to know which reward"),
    ],
)
def test_drop_solved_is_refused_where_nothing_passes(tiny, more, message):
    settings = [f"model.path={tiny(tokenizer=True)}", "data.drop_solved=true", *more]
    with pytest.raises(RolloutError, match=message):
        prepare(load_config("train", TrainConfig, settings))


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_epochs_take_every_row_in_the_files_order(tiny, tmp_path, algorithm):
    path = write_sevens(tmp_path / "rows.jsonl", rows=11)
    settings = [f"model.path={tiny(tokenizer=True)}", f"algorithm={algorithm}", *train_on_all(path)]
    settings += ["epochs=2", "prompts_per_step=4", "data.shuffle=false"]
    config, task = prepare(load_config("train", TrainConfig, settings))
    assert config.steps == 6
    prompts = [problem.example.prompt for problem in task.problems_after(0, 24, config.seed)]
    assert prompts == [f"Q{row % 11}?" for row in range(24)]


@pytest.mark.parametrize(
    ("file", "words", "epochs"),
    [
        ("steps: 7", ["epochs=2"], 2),
        ("epochs: 2", ["steps=7"], None),
        ("epochs: 2", ["recipe=smollm2_needle"], 2),
        ("steps: 7\nepochs: 2", ["epochs=null"], None),
    ],
)
def test_the_later_of_steps_and_epochs_wins(tmp_path, file, words, epochs):
    (tmp_path / "mine.yaml").write_text(file)
    config = load_config("train", TrainConfig, words, tmp_path / "mine.yaml")
    assert config.epochs == epochs
    assert epochs or config.steps == 7
    (tmp_path / "shown.yaml").write_text(config_yaml(config))
    assert load_config("train", TrainConfig, [], tmp_path / "shown.yaml").epochs == epochs


def test_steps_and_epochs_in_one_place_are_refused(tmp_path):
    with pytest.raises(RolloutError, match="The command sets both steps and epochs"):
        load_config("train", TrainConfig, ["steps=10", "epochs=2"])
    (tmp_path / "mine.yaml").write_text("steps: 7\nepochs: 2")
    with pytest.raises(RolloutError, match=r"mine\.yaml sets both"):
        load_config("train", TrainConfig, [], tmp_path / "mine.yaml")


def test_saved_samples_have_their_advantages_and_outlive_a_failing_function(
    engine, settings, build, tmp_path
):
    policy = build("sampling.top_k=2")
    policy.engines = lambda: engine
    settings = [*settings, "sampling.top_k=2", "sampling.n=8", "data.shuffle=false", "samples.prompts=4"]
    job, tracker = job_of([*settings, "algorithm.advantage=centred"], tmp_path)
    Reinforcement(job, policy, tracker).train(1)
    rows = saved_samples(tmp_path)
    means = [sum(row["reward"] for row in rows[first : first + 8]) / 8 for first in range(0, 32, 8)]
    assert [row["advantage"] for row in rows] == [
        row["reward"] - means[at // 8] for at, row in enumerate(rows)
    ]
    assert any(row["advantage"] for row in rows)

    (tmp_path / "mine.py").write_text(
        "def mine(batch):\n    assert batch.rows[0]['id'] and len(batch.texts) < 20\n    return batch.rewards"
    )
    (tmp_path / "failed").mkdir()
    job, tracker = job_of([*settings, f"algorithm.advantage={tmp_path}/mine.py:mine"], tmp_path / "failed")
    with pytest.raises(RolloutError, match="raised AssertionError"):
        Reinforcement(job, policy, tracker).train(1)
    assert [row["advantage"] for row in saved_samples(tmp_path / "failed")] == [None] * 32


def saved_samples(folder):
    return [json.loads(line) for line in (folder / "samples/train-000001.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_real_run_goes_on_with_more_epochs(tiny, tmp_path):
    """One source is always solved, by a reward that would fail on the other's rows."""
    (tmp_path / "mine.py").write_text(
        "def solved(completions, level):\n    return [1.0 * each for each in level]"
    )
    rows = [{"prompt": f"A{number}?", "data_source": "my/easy-v1.0", "level": 1} for number in range(6)]
    rows += [{"prompt": f"B{number}?", "data_source": "openai/gsm8k", "answer": "7"} for number in range(6)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = [
        *ROLLOUT,
        "train",
        f"model.path={tiny(tokenizer=True)}",
        *train_on_all(tmp_path / "rows.jsonl"),
    ]
    command += [f"reward_by_source.my/easy-v1.0={tmp_path}/mine.py:solved", f"output_dir={tmp_path}/run"]
    command += [
        "data.drop_solved=true",
        "data.shuffle=false",
        "prompts_per_step=4",
        "partial.extra_prompts=1",
    ]
    command += ["sampling.max_tokens=8", "trainer.lr_schedule=linear", "trainer.learning_rate=6e-4"]
    assert "epochs=1 is 3 steps" in run([*command, "epochs=1"])
    assert "Raise epochs to go on" in run([*command, "epochs=1"])
    assert "step 6/6" in run([*command, "epochs=2"])
    metrics = read_metrics(tmp_path / "run")[1:]
    assert [row["train/learning_rate"] * 1e4 for row in metrics] == pytest.approx([6, 4, 2, 3, 2, 1])
    assert [row.get("train/my_easy-v1_0/reward/mean") for row in metrics[3:]] == [None] * 3
    assert metrics[0]["train/my_easy-v1_0/reward/mean"] == 1
    assert [row["data/solved_fraction"] for row in metrics[2:]] == [0.5] * 4
    assert all(row["reward/failures"] == 0 for row in metrics)
