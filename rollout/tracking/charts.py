"""The geometry of the report's charts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rollout.tracking.logs import Row, is_number

LEFT, RIGHT, TOP, BOTTOM = 62, 468, 10, 196  # of the plot, in a picture of 480 by 220
MOST_POINTS = 500
Point = tuple[float, float]
Mark = tuple[int, str]
"""A step, and what began there."""


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[Point]]
    """An empty one keeps its place, so that a run has the same colour in every chart."""
    latest: dict[str, float]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, str]]


def line_chart(
    title: str, keys: Mapping[str, str], rows: Sequence[Row], marks: Sequence[Mark] = ()
) -> Chart | None:
    """`keys` maps each line's label to its metric. None if there is nothing to draw."""
    series = {label: points_of(key, rows) for label, key in keys.items()}
    return draw(title, series, marks) if any(series.values()) else None


def points_of(key: str, rows: Sequence[Row]) -> list[Point]:
    return [(int(row["step"]), row[key]) for row in rows if is_number(row.get(key))]


def draw(title: str, series: Mapping[str, list[Point]], marks: Sequence[Mark] = ()) -> Chart:
    lines = {label: _thinned(points) for label, points in series.items()}
    values = [0.0, *(value for points in lines.values() for _, value in points)]
    last_step = max([1, *(step for points in series.values() for step, _ in points)])
    y_values = _round_ticks(min(values), max(values))

    def x_of(step: float) -> float:
        return round(LEFT + step / last_step * (RIGHT - LEFT), 1)

    def y_of(value: float) -> float:
        return round(BOTTOM - (value - y_values[0]) / (y_values[-1] - y_values[0]) * (BOTTOM - TOP), 1)

    return Chart(
        title,
        {label: [(x_of(x), y_of(y)) for x, y in points] for label, points in lines.items()},
        {label: points[-1][1] for label, points in series.items() if points},
        [(x_of(x), f"{x:g}") for x in _round_ticks(0, max(5, last_step)) if x <= last_step],
        [(y_of(y), f"{y:.3g}" if abs(y) < 100 else f"{y:g}") for y in y_values],
        [(x_of(step), label) for step, label in marks if step <= last_step],
    )


def _round_ticks(low: float, high: float) -> list[float]:
    high = high if high - low > 1e-30 else low + 1
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _thinned(points: list[Point]) -> list[Point]:
    """A long run is drawn as the means of neighbouring steps."""
    size = math.ceil(len(points) / MOST_POINTS) or 1
    parts = (points[first : first + size] for first in range(0, len(points), size))
    return [(fmean(x for x, _ in part), fmean(y for _, y in part)) for part in parts]
