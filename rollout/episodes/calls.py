"""An agent's calls of the model: which of them share a sequence, and where its conversation branches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from rollout.types import FinishReason, Sample

Message = dict[str, Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class Call:
    """One that was answered. It holds only what it adds to earlier calls, as an agent resends its history."""

    sequence: int
    start: int
    """Its reply begins at this token of that sequence of its episode."""
    token_ids: np.ndarray
    """What it adds to the sequence: the rest of its prompt, and then its reply."""
    experts: np.ndarray | None
    """What it adds to the sequence's, with routing replay."""
    logprobs: np.ndarray
    weight_versions: np.ndarray
    """Both have an entry for each token of its reply."""
    constrained_at: list[int]
    finish_reason: FinishReason
    max_tokens: int

    parent: int | None
    shared_messages: int
    """Its conversation begins with so many messages of that earlier call's."""
    messages: list[Message]
    """The rest of its conversation, which ends with its reply."""

    @property
    def end(self) -> int:
        return self.start + len(self.logprobs)


def next_call(
    calls: Sequence[Call], prompt_ids: Sequence[int], reply: Sample, messages: list[Message], max_tokens: int
) -> Call:
    """It goes on with a sequence if its prompt begins with all of that one's tokens. Otherwise it forks."""
    prompt = np.array(prompt_ids, np.int32)
    sequences = by_sequence(calls)
    continued = [
        numbers[-1]
        for numbers in sequences
        if np.array_equal(prompt[: calls[numbers[-1]].end], token_ids_of([calls[each] for each in numbers]))
    ]
    last = max(continued, key=lambda number: calls[number].end, default=None)
    known = 0 if last is None else calls[last].end
    parent, shared = _branching_point(calls, messages[:-1], last)
    return Call(
        sequence=len(sequences) if last is None else calls[last].sequence,
        start=len(prompt),
        token_ids=np.concatenate([prompt[known:], np.array(reply.token_ids, np.int32)]),
        # Earlier calls keep the experts that they were drawn with.
        experts=None if reply.experts is None else reply.experts[max(0, known - 1) :].copy(),
        logprobs=np.array(reply.logprobs, np.float32),
        weight_versions=np.array(reply.weight_versions, np.int64),
        constrained_at=reply.constrained_at,
        finish_reason=reply.finish_reason,
        max_tokens=max_tokens,
        parent=parent,
        shared_messages=shared,
        messages=messages[shared:],
    )


def by_sequence(calls: Sequence[Call]) -> list[list[int]]:
    """For each sequence, the numbers of its calls."""
    numbers: dict[int, list[int]] = {}
    for number, call in enumerate(calls):
        numbers.setdefault(call.sequence, []).append(number)
    return list(numbers.values())


def token_ids_of(calls: Sequence[Call]) -> np.ndarray:
    """Of one sequence's calls."""
    return np.concatenate([call.token_ids for call in calls])


def conversations(calls: Sequence[Call]) -> list[list[Message]]:
    """Each call's, whole."""
    whole: list[list[Message]] = []
    for call in calls:
        earlier = [] if call.parent is None else whole[call.parent][: call.shared_messages]
        whole.append(earlier + call.messages)
    return whole


def _branching_point(
    calls: Sequence[Call], request: list[Message], continued: int | None
) -> tuple[int | None, int]:
    """The first call with the most messages in common, and how many those are."""
    earlier = conversations(calls)
    # A client may spell our reply in its own way, and the tokens show that it is the same.
    if continued is not None and len(earlier[continued]) <= len(request):
        return continued, len(earlier[continued])
    counts = [
        len(list(takewhile(lambda pair: pair[0] == pair[1], zip(each, request, strict=False))))
        for each in earlier
    ]
    most = max(counts, default=0)
    return counts.index(most) if most else None, most
