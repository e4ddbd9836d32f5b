"""A prompt's scored samples, as the trainer, the metrics and the saved samples need them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import get_args

from rollout.tasks.data.examples import Example
from rollout.tasks.rewards.scoring import Score
from rollout.tracking.logs import Row
from rollout.trainer import ScoredGroup
from rollout.types import Ending, Episode, Group, Sample


@dataclass(frozen=True)
class Outcome:
    example: Example
    group: Group
    scores: list[Score]
    """One for each of the group's sound samples."""

    def scored(self) -> Iterator[tuple[Sample, Score]]:
        return zip(sound_samples(self.group), self.scores, strict=True)

    def for_training(self, weight_version: int) -> ScoredGroup:
        kept = [(sample, score.reward) for sample, score in self.scored() if score.reward is not None]
        return ScoredGroup(
            prompt_ids=self.group.prompt_ids,
            samples=[sample for sample, _ in kept],
            rewards=[reward for _, reward in kept],
            weight_version=weight_version,
            origin=self.example.origin,
        )


def sound_samples(group: Group) -> list[Sample]:
    """Those that ended in an error are counted and left out: a reward for them would be a guess."""
    return [sample for sample in group.samples if sample.finish_reason != "error"]


def summarise(outcomes: Sequence[Outcome]) -> dict[str, float]:
    values: defaultdict[str, list[float]] = defaultdict(list)
    pairs = [pair for outcome in outcomes for pair in outcome.scored()]
    for sample, score in pairs:
        values["response/length_mean"].append(len(sample.token_ids))
        values["response/truncated_fraction"].append(sample.finish_reason == "length")
        if isinstance(sample, Episode):
            values["episode/turns_mean"].append(sum(each["role"] == "assistant" for each in sample.messages))
            values["episode/tool_errors_mean"].append(sample.tool_errors)
            for ending in set(get_args(Ending)) - {"error"}:
                values[f"episode/ending/{ending}"].append(sample.ending == ending)
        if score.reward is not None:
            values["reward/mean"].append(score.reward)
        for name, verdict in score.verdicts.items():
            for key, value in (verdict.details | {"mean": verdict.value}).items():
                if isinstance(value, float):
                    values[f"reward/{name}/{key}"].append(value)
    return {key: fmean(each) for key, each in values.items()} | {
        "reward/failures": sum(score.failure is not None for _, score in pairs),
        "response/errors": sum(len(outcome.group.samples) for outcome in outcomes) - len(pairs),
    }


def sample_rows(outcomes: Sequence[Outcome], split: str, step: int) -> list[Row]:
    return [
        {
            "step": step,
            "split": split,
            "origin": outcome.example.origin,
            "prompt": outcome.example.prompt,
            "answer": outcome.example.answer,
            "response": sample.text,
            "tokens": len(sample.token_ids),
            "finish_reason": sample.finish_reason,
            "reward": score.reward,
            "rewards": {name: each.value for name, each in score.verdicts.items()},
            "details": {name: each.details for name, each in score.verdicts.items() if each.details},
            "failure": score.failure,
            **({"messages": sample.messages, "ending": sample.ending} if isinstance(sample, Episode) else {}),
        }
        for outcome in outcomes
        for sample, score in outcome.scored()
    ]
