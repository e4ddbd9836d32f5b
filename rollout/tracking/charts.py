"""The geometry of the report's charts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rollout.tracking.logs import Row

LEFT, RIGHT, TOP, BOTTOM = 62, 468, 10, 196  # of the plot, in a picture of 480 by 220
MOST_POINTS = 500
Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[Point]]
    latest: dict[str, float]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(title: str, keys: Mapping[str, str], rows: Sequence[Row]) -> Chart | None:
    """`keys` maps each line's label to its metric. None if there is nothing to draw."""
    series = {
        label: points
        for label, key in keys.items()
        if (points := [(row["step"], row[key]) for row in rows if _is_number(row.get(key))])
    }
    if not series:
        return None
    values = [value for points in series.values() for _, value in points]
    last_step = max(1, *(row["step"] for row in rows))
    y_values = _round_ticks(min(0, *values), max(0, *values))

    def x_of(step: float) -> float:
        return round(LEFT + step / last_step * (RIGHT - LEFT), 1)

    def y_of(value: float) -> float:
        return round(BOTTOM - (value - y_values[0]) / (y_values[-1] - y_values[0]) * (BOTTOM - TOP), 1)

    return Chart(
        title,
        {label: [(x_of(x), y_of(y)) for x, y in _thinned(points)] for label, points in series.items()},
        {label: points[-1][1] for label, points in series.items()},
        [(x_of(x), f"{x:g}") for x in _round_ticks(0, max(5, last_step)) if x <= last_step],
        [(y_of(y), f"{y:.3g}" if abs(y) < 100 else f"{y:g}") for y in y_values],
    )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _round_ticks(low: float, high: float) -> list[float]:
    high = high if high - low > 1e-30 else low + 1
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _thinned(points: list[Point]) -> list[Point]:
    """A long run is drawn as the means of neighbouring steps."""
    size = math.ceil(len(points) / MOST_POINTS)
    parts = (points[first : first + size] for first in range(0, len(points), size))
    return [(fmean(x for x, _ in part), fmean(y for _, y in part)) for part in parts]
