"""Which metrics share a chart, and which charts share a section of the report."""

from collections.abc import Iterable

from rollout.tracking.logs import SPLITS, Row
from rollout.tracking.progress import set_names

MAIN_CHARTS = {
    "Reward": {"training": "reward/mean", "held out": "val/reward/mean"},
    "KL from the teacher, in nats per token": {"training": "train/teacher_kl", "held out": "val/teacher_kl"},
    "Response length, in tokens": {
        "training": "response/length_mean",
        "held out": "val/response/length_mean",
    },
    "Samples cut off, and groups with signal": {
        "cut off": "response/truncated_fraction",
        "with signal": "sampling/signal_share",
    },
    "Entropy, in nats per token": {"training": "train/entropy"},
    "Mismatch of log-probs": {"mean": "mismatch/logprob_abs_mean"},
    "The critic's loss": {"training": "critic/loss"},
}
FIRST_GROUPS = ("reward", "val", "response", "episode", "train", "loss", "advantage", "critic")


def metric_names(rows: Iterable[Row]) -> list[str]:
    return sorted({key for row in rows for key in row} - {"step"})


def main_charts(names: list[str]) -> dict[str, dict[str, str]]:
    """The loss leads only in supervised training, as a policy's loss says little."""
    loss = {"Loss, in nats per token": {"training": "train/loss", "held out": "val/loss"}}
    return loss | MAIN_CHARTS if "val/loss" in names else MAIN_CHARTS


def group_metrics(names: list[str]) -> dict[str, dict[str, list[str]]]:
    """By section and chart. A held-out metric joins the same one in training."""
    sets = {name for split in SPLITS for name in set_names(names, split)}
    groups: dict[str, dict[str, list[str]]] = {}
    for name in sorted(names, key=lambda name: name.startswith("val/")):
        twins = []
        if name.startswith("val/"):
            twins = [
                twin
                for twin in (name.removeprefix("val/"), "train" + name.removeprefix("val"))
                if twin in names
            ]
        title = twins[0] if twins else name
        groups.setdefault(_group_of(title, sets), {}).setdefault(title, []).append(name)
    first = [group for group in FIRST_GROUPS if group in groups]
    return {group: groups[group] for group in (*first, *sorted(groups.keys() - first))}


def _group_of(name: str, sets: set[str]) -> str:
    first, *rest = name.split("/")
    if first.startswith("pass@"):
        return "reward"
    if first in SPLITS and len(rest) > 1 and rest[0] in sets:
        return f"set {rest[0]}"
    if first == "val" and len(rest) > 1:
        return rest[0]
    return first if rest else "other"
