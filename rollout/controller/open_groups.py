"""The rollout pipeline. Each sample goes at its own pace: through its turns, or on into a later step."""

import queue
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace

from rollout.chat.transcripts import Transcriber
from rollout.controller.task import Problem
from rollout.engine.step_loop import StepLoop
from rollout.episodes.dialogue import Dialogue, Response
from rollout.episodes.trajectory import Trajectory
from rollout.errors import RolloutError
from rollout.types import Group, SamplingParams

Key = tuple[int, int]
"""A group's number, and a sample's within it."""
IDLE_SECONDS = 0.2


@dataclass
class TrajectoryGroup:
    problem: Problem
    params: SamplingParams
    first_version: int
    trajectories: list[Trajectory]

    @property
    def is_complete(self) -> bool:
        return all(trajectory.ending and not trajectory.awaits_close for trajectory in self.trajectories)

    @property
    def trainable(self) -> list[Trajectory]:
        return [trajectory for trajectory in self.trajectories if trajectory.is_trainable]


class OpenGroups:
    def __init__(self, dialogue: Dialogue | None = None, transcriber: Transcriber | None = None) -> None:
        self.groups: dict[int, TrajectoryGroup] = {}
        self._dialogue = dialogue
        self._transcriber = transcriber
        self._responses: queue.SimpleQueue[tuple[Key, Future[Response]]] = queue.SimpleQueue()
        self._asked: set[Key] = set()
        self._unopened: deque[Key] = deque()
        self._opened: set[Key] = set()
        """Episodes that wait for an instance of the user's class, and those that have one."""
        self._drawing: dict[Future[Group], Key] = {}
        self._drawn: deque[Future[Group]] = deque()
        """Those that have ended, in that order."""

    def add(
        self, number: int, problem: Problem, params: SamplingParams, version: int, budgets: Sequence[int] = ()
    ) -> None:
        """`budgets` gives each sample a `max_tokens` of its own."""
        has_instance = self._dialogue is not None and self._dialogue.has_instances
        trajectories = [
            Trajectory(
                problem.prompt_ids,
                budget,
                row=problem.example.row,
                origin=problem.example.origin,
                is_episode=self._dialogue is not None,
                awaits_reset=has_instance,
                awaits_close=has_instance,
            )
            for budget in budgets or [params.max_tokens] * params.n
        ]
        self.groups[number] = TrajectoryGroup(problem, params, version, trajectories)
        if has_instance:
            self._unopened.extend((number, index) for index in range(len(trajectories)))

    def run(
        self,
        loop: StepLoop,
        wanted: int,
        due_version: int = -1,
        on_complete: Callable[[int], None] = lambda number: None,
        check_for_stop: Callable[[], None] = lambda: None,
    ) -> None:
        """Until `wanted` groups are complete, among them all that began at `due_version` or before."""
        waiting = [number for number, group in self.groups.items() if not group.is_complete]
        due = {number for number in waiting if self.groups[number].first_version <= due_version}
        missing = wanted - (len(self.groups) - len(waiting))
        changed = [
            (number, index) for number in waiting for index in range(len(self.groups[number].trajectories))
        ]
        self._drawing, self._drawn = {}, deque()  # a run that failed has left its own
        # A later turn must join soon, and a pause must fall on the same step in every run.
        run_ahead = self._dialogue is None and wanted >= len(self.groups)
        try:
            while True:
                for key in changed:
                    self._move_on(key, loop)
                for number in dict.fromkeys(number for number, _ in changed):
                    if self.groups[number].is_complete:
                        on_complete(number)
                        due.discard(number)
                        missing -= 1
                if missing <= 0 and not due:
                    break
                check_for_stop()
                self._open_more()
                changed = self._take_turns(loop, run_ahead)
                changed += self._take_responses(wait=not (self._drawing or changed))
        finally:
            loop.abort(self._drawing)
        while self._drawing:  # each keeps what it has drawn, and goes on in a later run
            self._take_turns(loop, run_ahead=False)

    def take(self, count: int) -> dict[int, TrajectoryGroup]:
        """The oldest complete groups."""
        numbers = sorted(number for number, group in self.groups.items() if group.is_complete)[:count]
        return {number: self.groups.pop(number) for number in numbers}

    def copy_of_groups(self) -> dict[int, TrajectoryGroup]:
        return {
            number: replace(group, trajectories=[*group.trajectories])
            for number, group in self.groups.items()
        }

    def _move_on(self, key: Key, loop: StepLoop) -> None:
        number, index = key
        group = self.groups[number]
        trajectory = group.trajectories[index]
        if trajectory.awaits_reset or key in self._asked:
            return
        if trajectory.ending:
            if self._dialogue and trajectory.awaits_close:
                self._await(key, self._dialogue.end((self, key), has_failed=trajectory.failure is not None))
        elif not trajectory.awaits_response:
            params = replace(group.params, n=1, max_tokens=trajectory.max_tokens - trajectory.turn_start)
            begun = [turn] if (turn := trajectory.begun_turn()) else None
            # A group stays with one replica, which has the KV of its prompt and earlier turns.
            drawn = loop.submit(
                trajectory.context(), params, first_sample=index, begun=begun, affinity=number
            )
            self._drawing[drawn] = key
            drawn.add_done_callback(self._drawn.append)
        elif self._dialogue:
            response = self._dialogue.respond(
                (self, key), group.problem.example, trajectory.context(), trajectory.turns, trajectory.text
            )
            self._await(key, response)

    def _open_more(self) -> None:
        while self._dialogue and self._unopened and len(self._opened) < self._dialogue.max_open:
            key = self._unopened.popleft()
            self._opened.add(key)
            self._await(key, self._dialogue.begin((self, key), self.groups[key[0]].problem.example))

    def _await(self, key: Key, response: Future[Response]) -> None:
        self._asked.add(key)
        response.add_done_callback(lambda done: self._responses.put((key, done)))

    def _take_turns(self, loop: StepLoop, run_ahead: bool) -> list[Key]:
        if self._drawing and not self._drawn:
            loop.advance(run_ahead=run_ahead)
        keys = []
        while self._drawn:
            done = self._drawn.popleft()
            key, drawn = self._drawing.pop(done), done.result()
            trajectories, [turn] = self.groups[key[0]].trajectories, drawn.samples
            if self._transcriber:
                turn = self._transcriber.with_tags(turn, drawn.prompt_ids)
            trajectories[key[1]] = trajectories[key[1]].after_drawing(turn)
            keys.append(key)
        return keys

    def _take_responses(self, wait: bool) -> list[Key]:
        keys: list[Key] = []
        with suppress(queue.Empty):
            while self._dialogue:
                key, done = self._responses.get(wait and not keys, IDLE_SECONDS)
                group, response = self.groups[key[0]], done.result()
                trajectory = group.trajectories[key[1]]
                if trajectory.awaits_reset:
                    trajectory = _after_reset(trajectory, response, self._dialogue, group.problem)
                elif trajectory.ending:
                    trajectory = _after_close(trajectory, response)
                    self._opened.remove(key)
                else:
                    trajectory = _after_response(trajectory, response, self._dialogue)
                group.trajectories[key[1]] = trajectory
                self._asked.remove(key)
                keys.append(key)
        return keys


def _after_reset(
    trajectory: Trajectory, response: Response, dialogue: Dialogue, problem: Problem
) -> Trajectory:
    begun = replace(trajectory, awaits_reset=False, ending=response.ending, failure=response.failure)
    if begun.ending:
        return begun
    try:
        first = dialogue.first_prompt(problem.example, response.first_observation, begun.max_tokens)
    except RolloutError as error:
        return replace(begun, ending="environment_error", failure=str(error))
    if first is None:
        return begun
    return replace(begun, prompt=first.prompt, prompt_ids=first.prompt_ids, max_tokens=first.max_tokens)


def _after_close(trajectory: Trajectory, response: Response) -> Trajectory:
    closed = replace(
        trajectory,
        awaits_close=False,
        environment_reward=trajectory.environment_reward + response.reward,
        environment_state=response.state,
    )
    if response.failure and trajectory.ending != "error":
        return replace(closed, ending=response.ending, failure=response.failure)
    return closed


def _after_response(trajectory: Trajectory, response: Response, dialogue: Dialogue) -> Trajectory:
    answered = replace(
        trajectory,
        awaits_response=False,
        environment_reward=trajectory.environment_reward + response.reward,
        tool_errors=trajectory.tool_errors + response.tool_errors,
        ending=response.ending,
        failure=response.failure,
    )
    if answered.ending:
        return answered
    last_token = int(trajectory.tokens["token_ids"][-1])
    try:
        token_ids = dialogue.chat.observation_ids(response.observations, last_token, trajectory.turns == 1)
    except RolloutError as error:  # an environment gave messages that the template cannot show
        return replace(answered, ending="environment_error", failure=str(error))
    return answered.after_observing(response.observations, token_ids)
