"""Scored groups, as metrics and as saved samples."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import get_args

from rollout.controller.open_groups import TrajectoryGroup
from rollout.tracking.logs import Row
from rollout.tracking.tracker import Tracker
from rollout.types import Ending


def record(
    tracker: Tracker, groups: Sequence[TrajectoryGroup], split: str, step: int, saved_prompts: int | None
) -> None:
    prefix = "val/" if split == "val" else ""
    tracker.add({prefix + name: value for name, value in summarise(groups).items()})
    tracker.add_samples(split, step, sample_rows(groups[:saved_prompts], split, step))


def summarise(groups: Sequence[TrajectoryGroup]) -> dict[str, float]:
    values: defaultdict[str, list[float]] = defaultdict(list)
    errors = failures = 0
    for trajectory in (trajectory for group in groups for trajectory in group.trajectories):
        if (score := trajectory.score) is None:
            errors += 1
            continue
        failures += score.failure is not None
        values["response/length_mean"].append(len(trajectory.tokens))
        values["response/truncated_fraction"].append(trajectory.ending == "length")
        if trajectory.is_episode:
            values["episode/turns_mean"].append(trajectory.turns)
            values["episode/tool_errors_mean"].append(trajectory.tool_errors)
            for ending in set(get_args(Ending)) - {"error"}:
                values[f"episode/ending/{ending}"].append(trajectory.ending == ending)
        if score.reward is not None:
            values["reward/mean"].append(score.reward)
        for name, verdict in score.verdicts.items():
            for key, value in (verdict.details | {"mean": verdict.value}).items():
                if isinstance(value, float):
                    values[f"reward/{name}/{key}"].append(value)
    means = {key: fmean(numbers) for key, numbers in values.items()}
    return means | {"reward/failures": failures, "response/errors": errors}


def sample_rows(groups: Sequence[TrajectoryGroup], split: str, step: int) -> list[Row]:
    rows = []
    for group in groups:
        example = group.problem.example
        for trajectory in group.trajectories:
            if (score := trajectory.score) is None:
                continue
            row = {
                "step": step,
                "split": split,
                "origin": example.origin,
                "prompt": example.prompt,
                "answer": example.answer,
                "response": trajectory.text,
                "tokens": len(trajectory.tokens),
                "finish_reason": trajectory.finish_reason,
                "reward": score.reward,
                "rewards": {name: verdict.value for name, verdict in score.verdicts.items()},
                "details": {
                    name: verdict.details for name, verdict in score.verdicts.items() if verdict.details
                },
                "failure": score.failure,
            }
            if trajectory.is_episode:
                row |= {"messages": trajectory.messages, "ending": trajectory.ending}
            rows.append(row)
    return rows
