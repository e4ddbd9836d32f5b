"""One report of several runs, labelled by the settings that differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollout.errors import RolloutError
from rollout.models.registry import read_json
from rollout.tracking.charts import Chart, draw, points_of
from rollout.tracking.logs import CONFIG_FILE, EVAL_CONFIG_FILE, Row, RunLogs
from rollout.tracking.metric_groups import group_metrics, main_charts, metric_names
from rollout.tracking.pages import write_page
from rollout.tracking.progress import pass_names

SWEEP_FILE = "sweep.json"
CONFIG_FILES = (CONFIG_FILE, EVAL_CONFIG_FILE)
# What a config file records beside the settings, and what differs between any two runs.
NOT_COMPARED = (
    "format_version",
    "began",
    "began_with_plain_rows",
    "changes",
    "run_id",
    "started",
    "output_dir",
)
DIGESTS = ("data_fingerprint", "code_files", "made_from")
RESULTS = ("val/loss", "val/reward/mean", "val/teacher_kl", "reward/mean", "train/teacher_kl")
ABSENT = "-"


@dataclass
class Run:
    folder: Path
    label: str = ""
    outcome: str | None = None  # known only in a sweep
    error: str | None = None
    rows: list[Row] = field(init=False)
    settings: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        self.rows = list(RunLogs(self.folder).metrics.rows().values())
        files = [self.folder / name for name in CONFIG_FILES if (self.folder / name).is_file()]
        stored = read_json(files[0]) if files else {}
        # Each digest of a value from the environment has a salt of its own.
        stored.get("made_from", {}).pop("environment", None)
        self.settings = dict(_flattened({key: stored[key] for key in stored if key not in NOT_COMPARED}))


def is_run(folder: Path) -> bool:
    return RunLogs(folder).metrics.path.is_file()


def write_comparison(folders: Sequence[Path], path: Path) -> Path:
    """Each folder is a run's or a sweep's."""
    runs = list({run.folder.resolve(): run for folder in folders for run in _runs_in(folder)}.values())
    differing = _differing_keys(runs)
    if not all(run.label for run in runs) or len({run.label for run in runs}) < len(runs):
        _label(runs, differing)
    names = metric_names(row for run in runs for row in run.rows)
    results = [key for key in (*RESULTS, *(f"val/{name}" for name in pass_names(names))) if key in names]
    main = [key for keys in main_charts(names).values() for key in keys.values() if key in names]
    groups = {
        title: [_chart(key, runs) for keys in charts.values() for key in keys]
        for title, charts in group_metrics(names).items()
    }
    write_page(
        path,
        "comparison.html.jinja",
        name=folders[0].resolve().name if len(folders) == 1 else f"{len(runs)} runs",
        runs=runs,
        results={key: [_last(key, run) for run in runs] for key in results},
        differing={key: [run.settings.get(key, ABSENT) for run in runs] for key in differing},
        charts=[_chart(key, runs) for key in main],
        metric_charts=groups,
    )
    return path


def _runs_in(folder: Path) -> list[Run]:
    if is_run(folder):
        return [Run(folder)]
    if (account := folder / SWEEP_FILE).is_file():
        try:
            return [
                Run(folder / run["folder"], str(run["label"]), run["outcome"], run["error"])
                for run in read_json(account)["runs"]
            ]
        except (KeyError, TypeError) as error:
            raise RolloutError(f"{account} is damaged ({error!r}). Delete it to compare the runs.") from None
    if runs := [Run(inner) for inner in sorted(folder.glob("*")) if is_run(inner)]:
        return runs
    raise RolloutError(f"{folder} has no steps and no runs. Name the output_dir of a run or a sweep.")


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each value as text. Free-form keys stay together, so that lacking one is a difference."""
    for name, value in settings.items():
        if isinstance(value, dict) and not prefix and name not in ("reward_options", "code_files"):
            yield from _flattened(value, f"{name}.")
        else:
            yield (
                prefix + name,
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True),
            )


def _differing_keys(runs: Sequence[Run]) -> list[str]:
    """A key that a run lacks belongs to another release, and is no difference."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({run.settings[key] for run in runs if key in run.settings}) > 1]


def _label(runs: Sequence[Run], differing: Sequence[str]) -> None:
    """By as few settings as tell the runs apart, since one choice, such as an algorithm, changes many."""

    def labels(keys: Sequence[str]) -> list[str]:
        return [" ".join(f"{key}={run.settings.get(key, ABSENT)}" for key in keys) for run in runs]

    chosen = [key for key in differing if key.partition(".")[0] not in DIGESTS]
    distinct = len(set(labels(chosen)))
    # The engine's length follows from other settings, and an algorithm's name says more than its values.
    for key in sorted(
        reversed(chosen), key=lambda key: (key != "engine.max_model_len", key == "algorithm.name")
    ):
        fewer = [other for other in chosen if other != key]
        if len(set(labels(fewer))) == distinct:
            chosen = fewer
    found = labels(chosen)
    for run, label in zip(runs, found, strict=True):
        run.label = label if label and found.count(label) == 1 else f"{label} {run.folder}".strip()


def _chart(key: str, runs: Sequence[Run]) -> Chart:
    return draw(key, {run.label: points_of(key, run.rows) for run in runs})


def _last(key: str, run: Run) -> str:
    points = points_of(key, run.rows)
    return f"{points[-1][1]:.4g}" if points else ABSENT
