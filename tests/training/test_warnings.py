"""A run says what is going wrong. The bad runs are real ones, of a tiny model."""

import json
import string
from pathlib import Path

import numpy as np
import pytest

from rollout.cli.main import main
from rollout.tracking.health import CHECKS, Health
from tests.jobs import read_metrics, write_sevens
from tests.training.local_run import local_run
from tests.training.test_tracking import Page

CUT_OFF, DIVERGING, ENTROPY, SIGNAL, GAP = CHECKS
REWARDS = """
import random

DRAWS = random.Random(0)

def length(completions, completion_ids, **_):
    return [len(each) for each in completion_ids]

def brevity(solution_str, **_):
    return 1 / (1 + len(solution_str))

def has_a_letter(solution_str, **_):
    return float(any("a" <= each <= "z" for each in solution_str))

def one_letter(solution_str, **_):
    return float(has_a_letter(solution_str) and len(solution_str) < 4)

def lottery(solution_str, **_):
    return float(DRAWS.random() < 0.3)
"""
# A random model hardly ever ends a reply. With these, one token in five does.
ENDS = f"sampling.stop={json.dumps([*string.ascii_uppercase, *'0123456789!#%&()*+-./:;<=>?@^_|~'])}"


@pytest.fixture
def job(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(REWARDS)
    settings = [f"model.path={tiny(tokenizer=True)}", f"data.train={write_sevens(tmp_path / 'rows.jsonl')}"]
    return [*settings, "output_dir=run", "sampling.max_tokens=8", ENDS, "validation.every=0"]


def train(settings, **options):
    with local_run(settings, **options) as controller:
        controller.run()
    return Health(read_metrics(Path("run"))).warnings


def said(caplog):
    messages = [record.getMessage() for record in caplog.records if record.name.endswith("tracker")]
    caplog.clear()
    return messages


def titles(warnings):
    return [warning.title for warning in warnings]


def column(key):
    return {row["step"]: row[key] for row in read_metrics(Path("run")) if key in row}


@pytest.mark.thorough
def test_a_reward_for_length_gets_samples_cut_off_and_a_resume_knows_since_when(job, caplog):
    job += ["reward=rewards.py:length", "trainer.learning_rate=5e-3"]
    [warning] = train([*job, "steps=12"])
    cut_off = column("response/truncated_fraction")
    assert warning.title == CUT_OFF
    assert cut_off[warning.began - 1] < 0.5 < cut_off[warning.began]
    assert warning.noticed < 11 and said(caplog) == [f"Warning: {warning}"]

    train([*job, "steps=14"])
    assert said(caplog) == [f"Warning: {warning}"]
    written = Path("run/report.html").read_text()
    assert str(warning) in " ".join(Page(written).text.split())
    assert main(["report", "run"]) == 0
    assert Path("run/report.html").read_text() == written


@pytest.mark.thorough
def test_a_reward_for_brevity_crowds_out_the_right_answer(job):
    job += ["reward=[rewards.py:has_a_letter,rewards.py:brevity]", "reward_weights=[1,10]"]
    job += ["validation.pass_rewards=[has_a_letter]", "trainer.learning_rate=3e-3", "steps=12"]
    warning, *others = train(job)
    assert warning.title == DIVERGING and "reward/brevity/mean went from" in warning.figures
    assert not {CUT_OFF, GAP} & set(titles(others))
    assert column("reward/deciding") == column("reward/has_a_letter/mean")

    rows = [json.loads(line) for line in Path("run/samples/train-000001.jsonl").read_text().splitlines()]
    rewards = np.array([row["reward"] for row in rows]).reshape(8, 8)
    standardised = (rewards - rewards.mean(1, keepdims=True)) / rewards.std(1, ddof=1, keepdims=True)
    assert [row["advantage"] for row in rows] == pytest.approx(standardised.ravel(), abs=1e-3)
    assert rows[0]["columns"] == {"question": rows[0]["prompt"], "answer": "Always.\n#### 7"}
    page = " ".join(Page(Path("run/report_samples/train-000001.html").read_text()).text.split())
    for row in rows:
        assert f"Reward {row['reward']:.4g} Advantage {row['advantage']:+.3g}" in page
        assert "has_a_letter {has_a_letter:.4g} brevity {brevity:.4g}".format(**row["rewards"]) in page


@pytest.mark.thorough
def test_a_large_rate_collapses_the_entropy(job):
    warnings = train([*job, "reward=rewards.py:lottery", "trainer.learning_rate=0.1", "steps=14"])
    assert set(titles(warnings)) - {CUT_OFF} == {ENTROPY}  # what it is stuck on may never end
    began, entropy = next(each.began for each in warnings if each.title == ENTROPY), column("train/entropy")
    assert entropy[began] < entropy[1] / 2 and entropy[began] < entropy[began - 1]


@pytest.mark.thorough
def test_a_task_that_is_too_hard_gives_no_signal(job):
    [warning] = train([*job, "reward=exact", "steps=6"])
    assert (warning.title, warning.began, warning.noticed) == (SIGNAL, 1, 5)


@pytest.mark.thorough
def test_weights_that_never_reach_the_engine_widen_the_gap(job):
    first = {}

    def without_new_norms(weights):
        return [
            (name, first.setdefault(name, new.clone()) if "norm" in name else new) for name, new in weights
        ]

    job += ["reward=rewards.py:lottery", "trainer.learning_rate=2e-3", "trainer.warmup_steps=10"]
    assert titles(train([*job, "guard.logprob_gap=1", "steps=12"], on_sync=without_new_norms)) == [GAP]


@pytest.mark.thorough
def test_a_run_that_solves_its_task_is_left_in_peace(job, caplog):
    assert train([*job, "reward=rewards.py:one_letter", "trainer.learning_rate=5e-3", "steps=20"]) == []
    assert said(caplog) == []
    signal, entropy = column("sampling/prompts_with_signal"), column("train/entropy")
    assert sum(signal[step] for step in range(16, 21)) < 4 and entropy[20] < entropy[1] / 10


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("good_runs").iterdir()), ids=lambda path: path.stem
)
def test_a_recorded_run_of_smollm2_on_the_built_in_task_raises_none(path):
    rows = list(map(json.loads, path.read_text().splitlines()))
    assert rows[1]["response/truncated_fraction"] > 0.8 and rows[-1]["val/reward/mean"] > 0.5
    assert Health(rows).warnings == []


def noisy_run(steps, prompts, seed=0, **changes):
    """A run on a plateau, while a format is learnt. `changes` give a metric's expected value by step."""
    rng, step = np.random.default_rng(seed), np.arange(1, steps + 1)
    levels = {"right": 0.4, "form": 0.9 - 0.6 / step**0.3, "cut_off": 0.3, "entropy": 0.8, "gap": 0.01}
    levels = {name: level + 0 * step for name, level in levels.items()}
    levels |= {name: change(step) for name, change in changes.items()}

    def counts(name):
        """Of each prompt's 8 samples. Prompts differ much in how hard they are."""
        mean = levels[name].clip(1e-6, 1 - 1e-6)[:, None]
        return rng.binomial(8, rng.beta(2 * mean, 2 * (1 - mean), (steps, prompts)))

    right, form = counts("right"), counts("form").mean(1) / 8
    columns = dict.fromkeys(["reward/deciding", "reward/right/mean", "pass@1"], right.mean(1) / 8) | {
        "step": step,
        "reward/form/mean": form,
        "reward/mean": right.mean(1) / 8 + form,
        "response/truncated_fraction": counts("cut_off").mean(1) / 8,
        "train/entropy": levels["entropy"] * rng.lognormal(0, 0.3, steps),
        "mismatch/logprob_abs_mean": levels["gap"] * rng.lognormal(0, 0.3, steps),
        "sampling/prompts": np.full(steps, prompts),
        "sampling/prompts_with_signal": (right % 8 > 0).sum(1),
    }
    lists = [values.tolist() for values in columns.values()]
    return [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]


@pytest.mark.parametrize("prompts", [1, 2, 8, 64])
def test_noise_raises_none(prompts):
    runs = [noisy_run(40, prompts, seed) for seed in range(25)] + [noisy_run(5000, prompts)]
    assert [warning for rows in runs for warning in Health(rows).warnings] == []


def after(step, before, since):
    return lambda steps: np.where(steps < step, before, since)


@pytest.mark.parametrize(
    ("title", "changes"),
    [
        (CUT_OFF, {"cut_off": after(700, 0.3, 0.8)}),
        (DIVERGING, {"right": after(700, 0.5, 0.2), "form": after(700, 0.5, 0.9)}),
        (ENTROPY, {"entropy": after(700, 0.8, 0.05)}),
        (SIGNAL, {"right": after(700, 0.4, 0), "form": after(0, 0, 0.5)}),
        (GAP, {"gap": after(700, 0.01, 0.06)}),
    ],
)
def test_a_late_change_is_dated(title, changes):
    [warning] = Health(noisy_run(1000, 16, **changes)).warnings
    assert warning.title == title and not warning.has_ended
    assert abs(warning.began - 700) <= 2 and warning.noticed <= 760


def test_a_warning_ends_and_only_a_much_later_return_is_another():
    spells = [(100, 200), (300, 400), (1500, 2000)]
    rows = noisy_run(
        2000, 16, cut_off=lambda step: 0.1 + 0.8 * sum((a <= step) & (step <= b) for a, b in spells)
    )
    first, second = Health(rows).warnings
    assert (first.began, first.has_ended, second.began, second.has_ended) == (100, True, 1500, False)
    assert 400 <= first.last_seen <= 430


def test_what_is_no_fault_for_a_method_is_not_named():
    tied = noisy_run(60, 16, right=after(0, 0, 0), form=after(0, 0, 0.5))
    assert titles(Health(tied).warnings) == [SIGNAL]
    assert Health(row | {"critic/loss": 1.0} for row in tied).warnings == []
    long = noisy_run(60, 16, cut_off=after(0, 0, 1))
    assert titles(Health(long).warnings) == [CUT_OFF]
    assert Health(row | {"train/teacher_kl": 1.0} for row in long).warnings == []

    harder = noisy_run(200, 16, right=after(100, 0.6, 0.3), form=after(100, 0.5, 0.9))
    for held_out, expected in ((0.7, []), (0.4, [DIVERGING])):
        curriculum = [
            row | {"data/skipped_prompts": 3, "val/pass@1": 0.6 if row["step"] < 100 else held_out}
            for row in harder
        ]
        assert titles(Health(curriculum).warnings) == expected


def test_metrics_that_are_missing_or_not_finite_are_passed_over():
    rows = noisy_run(300, 16, entropy=after(200, 0.8, 0.05))
    for row in rows[::3]:
        row |= dict.fromkeys(row.keys() - {"step"})
    assert titles(Health([{"step": 0}, *rows]).warnings) == [ENTROPY]
