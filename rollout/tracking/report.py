"""Writes report.html from a run's logs, with no script and nothing to fetch from a network."""

import os
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rollout.errors import RolloutError
from rollout.images.thumbnails import as_shown
from rollout.tracking.charts import Chart, draw, line_chart, points_of
from rollout.tracking.health import ONE_REWARD, Health, RunWarning, with_signal_share
from rollout.tracking.logs import Row, RunLogs
from rollout.tracking.metric_groups import group_metrics, main_charts, metric_names
from rollout.tracking.pages import write_page
from rollout.tracking.progress import pass_names, set_names
from rollout.tracking.sample_pages import update_sample_pages

FAILURES = {"training": "reward/failures", "held out": "val/reward/failures"}
HOLDERS = {
    **dict.fromkeys(["generate", "validate"], "engine"),
    **dict.fromkeys(["train", "val_loss", "save"], "trainer"),
    "score": "scoring",
}
TIMELINE_STEPS = 30
SHOWN_SAMPLES = 3
STEPS_IN_A_ROW = 100  # of links to samples


def write_report(logs: RunLogs, path: Path | None = None) -> Path:
    rows = list(logs.metrics.rows().values())
    if not rows:
        raise RolloutError(f"{logs.metrics.path} has no steps. Name a run's output_dir.")
    names, warnings = metric_names(rows), Health(rows).warnings
    groups = {
        group: [draw(title, {key: points_of(key, rows) for key in keys}) for title, keys in members.items()]
        for group, members in group_metrics(names).items()
    }
    set_charts = [line_chart(title, keys, rows) for title, keys in _charts_of_sets(names).items()]
    path = path or logs.report
    pages = update_sample_pages(logs, path)
    with logs.reading():
        write_page(
            path,
            "report.html.jinja",
            name=logs.folder.resolve().name,
            last_step=rows[-1]["step"],
            warnings=sorted(warnings, key=lambda warning: warning.has_ended),
            charts=_leading_charts(rows, names, warnings),
            pages={split: {step: _link(page) for step, page in own.items()} for split, own in pages.items()},
            steps_in_a_row=STEPS_IN_A_ROW,
            batches=[_batch(logs, split, max(own)) for split, own in pages.items() if own],
            set_charts=list(filter(None, set_charts)),
            timeline=_timeline(logs.timeline.rows()),
            metric_charts=groups,
        )
    return path


def _leading_charts(rows: list[Row], names: list[str], warnings: list[RunWarning]) -> list[Chart]:
    rewards = {found[1]: name for name in names if (found := ONE_REWARD.fullmatch(name))}
    first, *others = main_charts(names).items()
    charts = dict([first, ("Each reward, in training", rewards if len(rewards) > 1 else {}), *others])
    charts["Held-out pass@K"] = {name: f"val/{name}" for name in _shown_passes(names)}
    if any(row.get(key) for row in rows for key in FAILURES.values()):
        charts["Samples that could not be scored"] = FAILURES
    rows, marks = list(map(with_signal_share, rows)), [(each.began, each.title) for each in warnings]
    return list(filter(None, (line_chart(title, keys, rows, marks) for title, keys in charts.items())))


def _shown_passes(keys: list[str]) -> list[str]:
    passes = pass_names(keys)
    return [passes[0], passes[-1]] if len(passes) > 1 else []


def _charts_of_sets(keys: list[str]) -> dict[str, dict[str, str]]:
    charts = {}
    for dataset in set_names(keys, "train") + set_names(keys, "val"):
        charts[f"Reward on {dataset}"] = {
            "training": f"train/{dataset}/reward/mean",
            "held out": f"val/{dataset}/reward/mean",
        }
        charts[f"Loss on {dataset}"] = {"held out": f"val/{dataset}/loss"}
        charts[f"pass@K on {dataset}"] = {name: f"val/{dataset}/{name}" for name in _shown_passes(keys)}
    return charts


def _link(page: Path) -> str:
    """From the report, which lies beside the pages' folder."""
    return quote(os.fsencode(f"{page.parent.name}/{page.name}"))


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
    rows = as_shown(logs.samples.read(split, step))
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
