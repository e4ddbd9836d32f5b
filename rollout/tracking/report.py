"""Writes report.html from a run's logs: one file, with no script and nothing to fetch."""

from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from rollout.errors import RolloutError
from rollout.tracking.charts import draw, line_chart, points_of
from rollout.tracking.conversation import branches_of
from rollout.tracking.logs import SPLITS, Row, RunLogs, replace_file
from rollout.tracking.metric_groups import group_metrics, main_charts, metric_names
from rollout.tracking.progress import pass_names, set_names
from rollout.tracking.terminal import as_text, printable

FAILURES = {"training": "reward/failures", "held out": "val/reward/failures"}
HOLDERS = {
    **dict.fromkeys(["generate", "validate"], "engine"),
    **dict.fromkeys(["train", "val_loss", "save"], "trainer"),
    "score": "scoring",
}
TIMELINE_STEPS = 30
SHOWN_SAMPLES = 3


def write_report(logs: RunLogs, path: Path | None = None) -> Path:
    rows = list(logs.metrics.rows().values())
    if not rows:
        raise RolloutError(f"{logs.metrics.path} has no steps. Name a run's output_dir.")
    names = metric_names(rows)
    leading = main_charts(names) | _charts_of_sets(names)
    charts = [line_chart(title, keys, rows) for title, keys in leading.items()]
    if any(row.get(key) for row in rows for key in FAILURES.values()):
        charts.append(line_chart("Samples that could not be scored", FAILURES, rows))
    groups = {
        group: [draw(title, {key: points_of(key, rows) for key in keys}) for title, keys in members.items()]
        for group, members in group_metrics(names).items()
    }
    path = path or logs.report
    try:
        write_page(
            path,
            "report.html.jinja",
            name=logs.folder.resolve().name,
            last_step=rows[-1]["step"],
            charts=list(filter(None, charts)),
            groups=groups,
            timeline=_timeline(logs.timeline.rows()),
            batches=[
                _batch(logs, split, steps[-1]) for split in SPLITS if (steps := logs.samples.steps(split))
            ],
        )
    except (LookupError, TypeError, ValueError, OSError) as error:
        raise RolloutError(f"A log in {logs.folder} is damaged or unreadable: {error!r}.") from error
    return path


def write_page(path: Path, template: str, **values: Any) -> None:
    replace_file(path, _templates().get_template(template).render(values))


def _charts_of_sets(keys: list[str]) -> dict[str, dict[str, str]]:
    passes = pass_names(keys)
    shown_passes = [passes[0], passes[-1]] if len(passes) > 1 else []
    charts = {"Held-out pass@K": {name: f"val/{name}" for name in shown_passes}}
    for dataset in set_names(keys, "train") + set_names(keys, "val"):
        charts[f"Reward on {dataset}"] = {
            "training": f"train/{dataset}/reward/mean",
            "held out": f"val/{dataset}/reward/mean",
        }
        charts[f"Loss on {dataset}"] = {"held out": f"val/{dataset}/loss"}
        charts[f"pass@K on {dataset}"] = {name: f"val/{dataset}/{name}" for name in shown_passes}
    return charts


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = lambda value: printable(as_text(value))
    environment.filters["branches"] = branches_of
    return environment


def _timeline(rows: dict[int, Row]) -> dict[str, Any]:
    steps = {
        step: [
            (HOLDERS.get(phase, "handover"), phase, start, seconds) for phase, start, seconds in row["spans"]
        ]
        for step, row in rows.items()
    }
    totals: Counter[str] = Counter()
    for spans in steps.values():
        for holder, _, _, seconds in spans:
            totals[holder] += seconds
    shown = dict(list(steps.items())[-TIMELINE_STEPS:])
    ends = [start + seconds for spans in shown.values() for _, _, start, seconds in spans]
    shares = {holder: seconds / (totals.total() or 1) for holder, seconds in totals.most_common()}
    return {"steps": shown, "longest": max([1e-3, *ends]), "shares": shares}


def _batch(logs: RunLogs, split: str, step: int) -> dict[str, Any]:
    rows = logs.samples.read(split, step)
    whole = [row for row in rows if not row["failure"]]
    ranked = sorted((row for row in whole if row["rewards"]), key=lambda row: -row["reward"])
    # A run may have no rewards.
    unranked = _of_different_prompts([row for row in whole if not row["rewards"]])
    best = _of_different_prompts(ranked[: (len(ranked) + 1) // 2])
    worst = _of_different_prompts(ranked[(len(ranked) + 1) // 2 :][::-1])
    failed = _of_different_prompts([row for row in rows if row["failure"]])
    columns = {"Best": best, "Worst": worst, "Examples": unranked, "Not scored": failed}
    return {
        "split": split,
        "step": step,
        "columns": {title: shown for title, shown in columns.items() if shown},
    }


def _of_different_prompts(rows: list[Row]) -> list[Row]:
    firsts: dict[str, Row] = {}
    for row in rows:
        firsts.setdefault(row["origin"], row)
    return list(firsts.values())[:SHOWN_SAMPLES]
