"""A page for each file of samples, since a page cannot read JSONL from a disk, nor hold a whole run."""

import hashlib
import math
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from rollout.errors import RolloutError
from rollout.images.thumbnails import as_shown
from rollout.tracking.logs import SPLITS, Row, RunLogs
from rollout.tracking.pages import write_page

Item = TypeVar("Item")
MOST_SAMPLES = 64  # on a page
MOST_OF_A_GROUP = 16
STAMP_START = "<!-- rollout samples "


def update_sample_pages(logs: RunLogs, report: Path) -> dict[str, dict[int, Path]]:
    """Writes only those that are missing or out of date. Returns all, by split and step."""
    folder, run = report.with_name(f"{report.stem}_samples"), logs.folder.resolve()
    pages: dict[str, dict[int, Path]] = {split: {} for split in SPLITS}
    with logs.reading():
        stamps = {page: _stamp_in(page) for page in folder.glob("*.html")}
        for split in SPLITS:
            for step in logs.samples.steps(split):
                source = logs.samples.path(split, step)
                page = pages[split][step] = folder / f"{source.stem}.html"
                stamp, found = _stamp_of(run, source), stamps.pop(page, STAMP_START)
                if not found.startswith(STAMP_START):
                    raise RolloutError(f"{page} is not one of the report's pages. Move it.")
                if found != stamp:
                    values = _page_values(as_shown(logs.samples.read(split, step)))
                    values |= {"stamp": stamp, "split": split, "step": step, "file": source.name}
                    write_page(page, "samples.html.jinja", name=run.name, **values)
        for page, stamp in stamps.items():
            if stamp.startswith(STAMP_START):  # of a step that a resume has taken back
                page.unlink()
    return pages


def _stamp_of(run: Path, source: Path) -> str:
    """A page's first line, which tells what it was made from."""
    status = source.stat()
    digest = hashlib.sha256(ascii((run, status.st_size, status.st_mtime_ns)).encode()).hexdigest()
    return f"{STAMP_START}{digest[:16]} -->"


def _stamp_in(page: Path) -> str:
    with page.open("rb") as file:
        return file.readline(100).decode(errors="replace").strip()


def _page_values(rows: list[Row]) -> dict[str, Any]:
    """Whole groups, since an advantage is relative to its group."""
    runs = groupby(rows, key=lambda row: (row.get("dataset"), row["origin"]))
    groups = sorted((sorted(group, key=_reward, reverse=True) for _, group in runs), key=_mean_reward)[::-1]
    size = min(max(map(len, groups)), MOST_OF_A_GROUP)
    shown = [
        {"rows": _spread(group, size), "size": len(group), "mean": _mean_reward(group)}
        for group in _spread(groups, MOST_SAMPLES // size)
    ]
    return {"groups": shown, "group_count": len(groups), "sample_count": len(rows)}


def _reward(row: Row) -> float:
    return row["reward"] if row["rewards"] and row["reward"] is not None else -math.inf


def _mean_reward(group: list[Row]) -> float:
    return fmean([reward for reward in map(_reward, group) if reward > -math.inf] or [-math.inf])


def _spread(ranked: list[Item], count: int) -> list[Item]:
    """The first, the last, and others at even steps between them."""
    if len(ranked) <= count:
        return ranked
    return [ranked[round(place * (len(ranked) - 1) / (count - 1))] for place in range(count)]
