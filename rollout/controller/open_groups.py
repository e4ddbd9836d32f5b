"""Groups whose samples each go at their own pace: through an episode's turns, or on into a later step."""

import json
import queue
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, cast

from rollout.cluster.routing import balance
from rollout.controller.attempts import Attempt
from rollout.engine.turns import Ended, Turn
from rollout.errors import RolloutError
from rollout.tasks.episodes.dialogue import Dialogue, Response
from rollout.tasks.task import Problem
from rollout.types import Group, SamplingParams

Key = tuple[int, int]
"""A group's number, and a sample's within it."""
IDLE_SECONDS = 0.2
FILE_NAME = "open_groups.json"


class TurnStreams(Protocol):
    count: int

    def exchange(self, turns: Mapping[int, list[Turn]]) -> Ended: ...

    def pause(self) -> Ended: ...


@dataclass
class OpenGroup:
    problem: Problem
    params: SamplingParams
    first_version: int
    attempts: list[Attempt]

    @property
    def is_complete(self) -> bool:
        return all(each.ending for each in self.attempts)

    def seen_by(self, index: int) -> list[int]:
        """All that comes before a sample's current turn."""
        attempt = self.attempts[index]
        return self.problem.prompt_ids.tolist() + attempt.token_ids[: attempt.turn_start]


class OpenGroups:
    def __init__(self, dialogue: Dialogue | None) -> None:
        self.groups: dict[int, OpenGroup] = {}
        self._dialogue = dialogue
        self._responses: queue.SimpleQueue[tuple[Key, Future[Response]]] = queue.SimpleQueue()
        self._asked: set[Key] = set()

    def add(
        self, number: int, problem: Problem, params: SamplingParams, version: int, budgets: Sequence[int] = ()
    ) -> None:
        attempts = [Attempt(budget) for budget in budgets or [params.max_tokens] * params.n]
        self.groups[number] = OpenGroup(problem, params, version, attempts)

    def run(
        self,
        streams: TurnStreams,
        wanted: int,
        due_version: int,
        on_group: Callable[[int, Group], None] = lambda number, group: None,
        between_slices: Callable[[], None] = lambda: None,
    ) -> None:
        """Until `wanted` groups are complete, among them all that began at `due_version` or before."""
        waiting = [number for number, group in self.groups.items() if not group.is_complete]
        due = {number for number in waiting if self.groups[number].first_version <= due_version}
        missing = wanted - (len(self.groups) - len(waiting))
        # A group stays with one replica, which has the KV of its earlier turns.
        shares = balance([1] * len(waiting), streams.count)
        replica_of = {waiting[index]: replica for replica, share in enumerate(shares) for index in share}
        changed = [
            (number, index) for number in waiting for index in range(len(self.groups[number].attempts))
        ]
        drawing = 0
        while True:
            turns: defaultdict[int, list[Turn]] = defaultdict(list)
            for key in changed:
                if turn := self._move_on(key):
                    turns[replica_of[key[0]]].append(turn)
            for number in dict.fromkeys(number for number, _ in changed):
                if self.groups[number].is_complete:
                    on_group(number, self._as_group(number))
                    due.discard(number)
                    missing -= 1
            if missing <= 0 and not due:
                break
            between_slices()
            drawing += sum(map(len, turns.values()))
            changed = self._record(streams.exchange(turns)) if drawing else []
            drawing -= len(changed)
            changed += self._take_responses(wait=not (drawing or changed))
        self._record(streams.pause())

    def take(self, count: int) -> dict[int, Group]:
        """The oldest complete groups."""
        numbers = sorted(number for number, group in self.groups.items() if group.is_complete)[:count]
        taken = {number: self._as_group(number) for number in numbers}
        self.groups = {number: group for number, group in self.groups.items() if number not in taken}
        return taken

    def copy_of_groups(self) -> dict[int, OpenGroup]:
        return {number: replace(group, attempts=[*group.attempts]) for number, group in self.groups.items()}

    def _move_on(self, key: Key) -> Turn | None:
        group = self.groups[key[0]]
        attempt = group.attempts[key[1]]
        if attempt.ending:
            if self._dialogue:
                self._dialogue.end((self, key))
            return None
        seen = group.seen_by(key[1])
        if not attempt.awaits_response:
            params = replace(group.params, n=1, max_tokens=attempt.max_tokens - attempt.turn_start)
            return Turn(key, seen, params, key[1], attempt.begun_turn())
        if self._dialogue and key not in self._asked:
            self._asked.add(key)
            response = self._dialogue.respond(
                (self, key), group.problem.example, seen, attempt.turns, attempt.text
            )
            response.add_done_callback(lambda done: self._responses.put((key, done)))
        return None

    def _record(self, ended: Ended) -> list[Key]:
        keys = [cast(Key, key) for key, _ in ended]
        for (number, index), (_, turn) in zip(keys, ended, strict=True):
            group = self.groups[number]
            if self._dialogue:
                turn = self._dialogue.transcriber.with_tags(turn, group.seen_by(index))
            group.attempts[index] = group.attempts[index].after_drawing(turn, self._dialogue is not None)
        return keys

    def _take_responses(self, wait: bool) -> list[Key]:
        keys: list[Key] = []
        with suppress(queue.Empty):
            while self._dialogue:
                key, done = self._responses.get(wait and not keys, IDLE_SECONDS)
                attempts, response = self.groups[key[0]].attempts, done.result()
                last_token = attempts[key[1]].token_ids[-1]
                ids = (
                    []
                    if response.ending
                    else self._dialogue.chat.observation_ids(response.observations, last_token)
                )
                attempts[key[1]] = attempts[key[1]].after_response(response, ids)
                self._asked.remove(key)
                keys.append(key)
        return keys

    def _as_group(self, number: int) -> Group:
        group = self.groups[number]
        samples = [each.as_sample(self._dialogue is not None) for each in group.attempts]
        return Group(group.problem.prompt_ids.tolist(), samples)


def write_groups(checkpoint: Path, groups: Mapping[int, OpenGroup]) -> None:
    """The prompts are left out, since a group's number gives its prompt."""
    rows = [
        {
            "number": number,
            "seed": group.params.seed,
            "first_version": group.first_version,
            "attempts": [vars(each) for each in group.attempts],
        }
        for number, group in groups.items()
    ]
    (checkpoint / FILE_NAME).write_text(json.dumps(rows))


def read_groups(
    checkpoint: Path, problem_of: Callable[[int], Problem], params: SamplingParams
) -> dict[int, OpenGroup]:
    try:
        return {
            row["number"]: OpenGroup(
                problem_of(row["number"]),
                replace(params, seed=row["seed"]),
                row["first_version"],
                [Attempt(**each) for each in row["attempts"]],
            )
            for row in json.loads((checkpoint / FILE_NAME).read_bytes())
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RolloutError(
            f"{checkpoint / FILE_NAME} is damaged ({error!r}). Restore it, or move its checkpoint away."
        ) from error
