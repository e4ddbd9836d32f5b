"""What a sample earns when a reward has failed on it: never more than a sample that was scored."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rollout.episodes.episode import Score, Verdict

Weights = Mapping[str, float]
"""Of the rewards, by name."""


@dataclass(frozen=True)
class BadReply(Verdict):
    """The reward failed on this reply while it scored others."""


@dataclass(frozen=True)
class Outage(Verdict):
    """The reward failed whatever the reply."""


def score_of(verdicts: dict[str, Verdict], weights: Weights) -> Score:
    """A sample with a failure has no reward yet."""
    terms = _terms(verdicts, weights)
    failure = "; ".join(f"{name} {each.failure}" for name, each in verdicts.items() if each.failure)
    if terms and not failure:
        return Score(sum(terms), verdicts)
    return Score(None, verdicts, failure or "every reward returned None")


def is_due_to_reply(score: Score) -> bool:
    failed = [verdict for verdict in score.verdicts.values() if verdict.failure]
    return bool(failed) and all(isinstance(verdict, BadReply) for verdict in failed)


def settle(groups: list[list[Score]], weights: Weights, policy: str | float) -> list[list[Score]]:
    """Gives the failed samples what `scoring.on_failure` says. Those of an outage stay without a reward."""
    batch = [score for group in groups for score in group]

    def settled(score: Score, group: list[Score]) -> Score:
        if not score.failure or policy == "skip":
            return score
        if any(isinstance(verdict, Outage) for verdict in score.verdicts.values()):
            return score
        if not isinstance(policy, str):
            return replace(_lowest(score, group, weights), reward=float(policy))
        # Where no second call could tell the cause, the neighbours show whether the reward works.
        neighbours = group if len(group) > 1 else batch
        if is_due_to_reply(score) or not all(neighbour.failure for neighbour in neighbours):
            return _lowest(score, group, weights)
        return score

    return [[settled(score, group) for score in group] for group in groups]


def count_every_sample(groups: list[list[Score | None]], weights: Weights) -> list[list[Score]]:
    """For held-out means, which a sample that is left out would raise. None is a sample that had an error."""
    unscored = Verdict(failure="its logits were not finite")
    in_error = Score(None, dict.fromkeys(weights, unscored), unscored.failure)
    scored = [[score or in_error for score in group] for group in groups]
    zeros: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for score in (score for group in scored for score in group):
        for name, verdict in score.verdicts.items():
            zeros[name] |= {key: 0.0 for key, value in verdict.details.items() if isinstance(value, float)}

    def counted(score: Score, group: list[Score]) -> Score:
        score = _lowest(score, group, weights) if score.reward is None else score
        verdicts = {
            name: replace(verdict, details=zeros[name] | verdict.details) if verdict.failure else verdict
            for name, verdict in score.verdicts.items()
        }
        return replace(score, verdicts=verdicts)

    return [[counted(score, group) for score in group] for group in scored]


def _lowest(score: Score, group: Sequence[Score], weights: Weights) -> Score:
    """0, or the group's lowest if that is less: in all, and from each reward that failed."""
    verdicts = dict(score.verdicts)
    for name, verdict in score.verdicts.items():
        if verdict.failure:
            worst = max if weights[name] < 0 else min
            value = worst(0.0, *(other.verdicts[name].value or 0.0 for other in group))
            verdicts[name] = Verdict(value, verdict.failure, verdict.details)
    own_penalties = sum(_terms(score.verdicts, weights))  # which a failure must not wipe out
    return Score(min(0.0, own_penalties, *(other.reward or 0.0 for other in group)), verdicts, score.failure)


def _terms(verdicts: Mapping[str, Verdict], weights: Weights) -> list[float]:
    return [weights[name] * verdict.value for name, verdict in verdicts.items() if verdict.value is not None]
