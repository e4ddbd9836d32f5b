"""Scored groups, as metrics and as saved samples."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import get_args

from rollout.controller.open_groups import EpisodeGroup
from rollout.controller.saved_columns import saved_columns
from rollout.engine.scheduler.scheduler import Counters
from rollout.episodes.calls import Call, by_sequence
from rollout.episodes.episode import Ending, Score
from rollout.images.thumbnails import as_saved
from rollout.rewards.passes import PassRule, pass_at_k, reported_ks
from rollout.tracking.logs import Row
from rollout.tracking.tracker import Tracker


def record(
    tracker: Tracker,
    groups: Sequence[EpisodeGroup],
    split: str,
    step: int,
    saved_prompts: int | None,
    pass_rule: PassRule | None = None,
) -> None:
    sets: defaultdict[str, list[EpisodeGroup]] = defaultdict(list)
    for group in groups:
        for name in group.problem.set_names:
            sets[name].append(group)
    parts = {"val/" if split == "val" else "": groups}
    parts |= {f"{split}/{name}/": members for name, members in sets.items()}
    for prefix, members in parts.items():
        metrics = summarise(members)
        if pass_rule:
            metrics |= pass_rates(members, pass_rule) | deciding_reward(members, pass_rule)
        tracker.add({prefix + name: value for name, value in metrics.items()})
    saved = groups[:saved_prompts]
    if split == "val" and sets:  # they come one after another, so the first would take every place
        firsts = {id(group) for members in (groups, *sets.values()) for group in members[:saved_prompts]}
        saved = [group for group in groups if id(group) in firsts]
    tracker.add_samples(split, step, sample_rows(saved, split, step, pass_rule))
    if pass_rule:
        pass_rule.require_keys([each.score for group in groups for each in group.episodes if each.score])


def draft_metrics(before: Counters, after: Counters) -> dict[str, float]:
    drafted = after.drafted_tokens - before.drafted_tokens
    accepted = after.accepted_tokens - before.accepted_tokens
    if not drafted:
        return {}
    return {"speculation/accepted_tokens": accepted, "speculation/acceptance": accepted / drafted}


def cache_metrics(before: Counters, after: Counters) -> dict[str, float]:
    cached = after.cached_tokens - before.cached_tokens
    total = cached + after.prefilled_tokens - before.prefilled_tokens
    return {"episode/cached_prompt_fraction": cached / total} if total else {}


def pass_rates(groups: Sequence[EpisodeGroup], rule: PassRule) -> dict[str, float]:
    """A sample that could not be judged counts as drawn, and as not passed."""
    n = len(groups[0].episodes)
    passed = [sum(rule.passes(episode.score) for episode in group.episodes) for group in groups]
    return {f"pass@{k}": fmean(pass_at_k(n, count, k) for count in passed) for k in reported_ks(n)}


def deciding_reward(groups: Sequence[EpisodeGroup], rule: PassRule) -> dict[str, float]:
    """The mean of the reward that tells a right answer, where there are others that could be gamed."""
    scores = [episode.score for group in groups for episode in group.episodes if episode.score]
    has_others = any(score.verdicts.keys() - rule.rewards for score in scores)
    values = [min(own) for score in scores if (own := rule.values(score))]
    return {"reward/deciding": fmean(values)} if has_others and values else {}


def summarise(groups: Sequence[EpisodeGroup]) -> dict[str, float]:
    values: defaultdict[str, list[float]] = defaultdict(list)
    errors = failures = 0
    for episode in (episode for group in groups for episode in group.episodes):
        errors += episode.ending == "error"
        if (score := episode.score) is None:
            continue
        failures += score.failure is not None and episode.ending != "error"
        values["response/length_mean"].append(episode.drawn_count)
        values["response/truncated_fraction"].append(episode.is_truncated)
        if episode.is_agent:
            values["episode/calls_mean"].append(len(episode.calls))
            values["episode/sequences_mean"].append(len(by_sequence(episode.calls)))
            if constrained := sum(len(call.constrained_at) for call in episode.calls):
                values["episode/constrained_fraction"].append(constrained / episode.drawn_count)
        elif episode.is_multi_turn:
            values["episode/turns_mean"].append(episode.turns)
            values["episode/tool_errors_mean"].append(episode.tool_errors)
        if episode.is_multi_turn:
            values["episode/observation_tokens_mean"].append(episode.token_count - episode.drawn_count)
            for ending in set(get_args(Ending)) - {"error"}:
                values[f"episode/ending/{ending}"].append(episode.ending == ending)
        if score.reward is not None and score.verdicts:  # a run may have no rewards
            values["reward/mean"].append(score.reward)
        for name, verdict in score.verdicts.items():
            for key, value in (verdict.details | {"mean": verdict.value}).items():
                if isinstance(value, float):
                    values[f"reward/{name}/{key}"].append(value)
    means = {key: fmean(numbers) for key, numbers in values.items()}
    return means | {"reward/failures": failures, "response/errors": errors}


def sample_rows(
    groups: Sequence[EpisodeGroup], split: str, step: int, pass_rule: PassRule | None = None
) -> list[Row]:
    rows = []
    for group in groups:
        example = group.problem.example
        columns = saved_columns(example.row)
        for episode in group.episodes:
            if episode.score is None and split == "train" and not episode.is_agent:
                continue
            score = episode.score or Score(None, {}, "its logits were not finite")
            row: Row = {
                "step": step,
                "split": split,
                "origin": example.origin,
                "prompt": episode.prompt or example.prompt,
                "answer": example.answer,
                "response": episode.text,
                "tokens": episode.drawn_count,
                "finish_reason": episode.finish_reason,
                "reward": score.reward,
                "rewards": {name: verdict.value for name, verdict in score.verdicts.items()},
                "advantage": score.advantage,
                "details": {
                    name: verdict.details for name, verdict in score.verdicts.items() if verdict.details
                },
                "failure": score.failure,
                "columns": columns,
            }
            if group.problem.dataset is not None:
                row["dataset"] = group.problem.dataset
            if pass_rule:
                row["passed"] = pass_rule.passes(episode.score)
            if episode.is_multi_turn:
                row |= {"messages": episode.messages, "ending": episode.ending}
            if episode.is_agent:
                row["calls"] = list(map(_saved_call, episode.calls))
            rows.append(row)
    return as_saved(rows)


def _saved_call(call: Call) -> Row:
    return {
        "parent": call.parent,
        "shared_messages": call.shared_messages,
        "messages": call.messages,
        "sequence": call.sequence,
        "prompt_tokens": call.start,
        "tokens": len(call.logprobs),
        "finish_reason": call.finish_reason,
    }
