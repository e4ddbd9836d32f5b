"""The rollout pipeline. Each sample goes at its own pace: through its turns, or on into a later step."""

import queue
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rollout.chat.transcripts import Transcriber
from rollout.data.prompts import Problem
from rollout.engine.requests import derive_key
from rollout.engine.step_loop import StepLoop
from rollout.episodes.dialogue import Dialogue, Response
from rollout.episodes.episode import Episode
from rollout.errors import RolloutError
from rollout.images.marks import images_in
from rollout.server.call_queue import CallQueue
from rollout.types import Group, Prompt, Sample, SamplingParams

if TYPE_CHECKING:
    from rollout.controller.agents import Agents

Key = tuple[int, int]
"""A group's number, and a sample's within it."""
IDLE_SECONDS = 0.2


@dataclass
class EpisodeGroup:
    problem: Problem
    params: SamplingParams
    first_version: int
    episodes: list[Episode]

    @property
    def is_complete(self) -> bool:
        return all(episode.ending and not episode.awaits_close for episode in self.episodes)

    @property
    def trainable(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.is_trainable]


class OpenGroups:
    def __init__(
        self,
        dialogue: Dialogue | None = None,
        transcriber: Transcriber | None = None,
        open_elsewhere: int = 0,
        agents: "Agents | None" = None,
    ) -> None:
        """`open_elsewhere` episodes of other groups count against `episodes.max_open` too."""
        runner = dialogue or agents
        self._max_open = runner.max_open - open_elsewhere if runner else 0
        self.groups: dict[int, EpisodeGroup] = {}
        self._dialogue = dialogue
        self._transcriber = transcriber
        self._agents = agents
        self._responses: queue.SimpleQueue[tuple[Key, Future[Any]] | None] = queue.SimpleQueue()
        """A dialogue's responses, or agents' whole episodes. None only ends a wait."""
        self._calls = CallQueue(wake=lambda: self._responses.put(None))
        self._asked: set[Key] = set()
        self._unopened: deque[Key] = deque()
        self._opened: set[Key] = set()
        """Episodes that wait for an agent or an instance of the user's class, and those that have one."""
        self._drawing: dict[Future[Group], Key] = {}
        self._drawn: deque[Future[Group]] = deque()
        """Those that have ended, in that order."""

    @property
    def open_count(self) -> int:
        return len(self._opened)

    def add(
        self, number: int, problem: Problem, params: SamplingParams, version: int, budgets: Sequence[int] = ()
    ) -> None:
        """`budgets` gives each sample a `max_tokens` of its own."""
        is_agent = self._agents is not None
        has_instance = is_agent or (self._dialogue is not None and self._dialogue.has_instances)
        prompt_ids = problem.prompt_ids.tolist()
        episodes = [
            Episode(
                prompt_ids=prompt_ids,
                prompt_images=() if is_agent else problem.example.images,
                max_tokens=budget,
                origin=problem.example.origin,
                row=problem.example.row,
                is_multi_turn=is_agent or self._dialogue is not None,
                is_agent=is_agent,
                has_instance=has_instance,
                awaits_reset=has_instance,
                awaits_close=has_instance,
            )
            for budget in budgets or [params.max_tokens] * params.n
        ]
        self.groups[number] = EpisodeGroup(problem, params, version, episodes)
        if has_instance:
            self._unopened.extend((number, index) for index in range(len(episodes)))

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
            (number, index) for number in waiting for index in range(len(self.groups[number].episodes))
        ]
        self._drawing, self._drawn = {}, deque()  # a run that failed has left its own
        # A later turn must join soon, and a pause must fall on the same step in every run. Agents' calls come
        # at no fixed step anyway, and their endpoint keeps this thread waiting for the interpreter.
        run_ahead = self._agents is not None or (not self._dialogue and wanted >= len(self.groups))
        try:
            while True:
                for key in changed:
                    self._move_on(key, loop)
                for number in dict.fromkeys(number for number, _ in changed):
                    if self.groups[number].is_complete:
                        on_complete(number)
                        due.discard(number)
                        missing -= 1
                if missing > 0 or due:
                    self._open_more()
                elif self.open_count <= self._max_open // 2:  # a validation needs places too
                    break
                check_for_stop()
                self._calls.submit(loop)
                changed = self._take_turns(loop, run_ahead)
                changed += self._take_responses(wait=not (self._drawing or self._calls.drawing or changed))
        finally:
            loop.abort([*self._drawing, *self._calls.drawing])
        while (
            self._drawing or self._calls.drawing
        ):  # each keeps what it has drawn, and goes on in a later run
            self._take_turns(loop, run_ahead=False)

    def take(self, count: int) -> dict[int, EpisodeGroup]:
        """The oldest complete groups."""
        numbers = sorted(number for number, group in self.groups.items() if group.is_complete)[:count]
        return {number: self.groups.pop(number) for number in numbers}

    def copy_of_groups(self) -> dict[int, EpisodeGroup]:
        return {number: replace(group, episodes=[*group.episodes]) for number, group in self.groups.items()}

    def _move_on(self, key: Key, loop: StepLoop) -> None:
        number, index = key
        group = self.groups[number]
        episode = group.episodes[index]
        if episode.awaits_reset or key in self._asked:
            return
        if episode.ending:
            if self._dialogue and episode.awaits_close:
                self._await(key, self._dialogue.end((self, key), has_failed=episode.failure is not None))
        elif not episode.awaits_response:
            params = replace(group.params, n=1, max_tokens=episode.max_tokens - episode.turn_start)
            begun = [turn] if (turn := episode.begun_turn()) else None
            # A group stays with one replica, which has the KV of its prompt and earlier turns.
            images = episode.images
            prompt = Prompt(episode.context(), images) if images else episode.context()
            drawn = loop.submit(prompt, params, first_sample=index, begun=begun, affinity=number)
            self._drawing[drawn] = key
            drawn.add_done_callback(self._drawn.append)
        elif self._dialogue:
            response = self._dialogue.respond(
                (self, key), group.problem.example, episode.context(), episode.turns, episode.text
            )
            self._await(key, response)

    def _open_more(self) -> None:
        while self._unopened and len(self._opened) < self._max_open:
            number, index = key = self._unopened.popleft()
            self._opened.add(key)
            group = self.groups[number]
            if self._dialogue:
                self._await(key, self._dialogue.begin((self, key), group.problem.example))
            elif self._agents:
                episode, seed = group.episodes[index], derive_key(group.params.seed or 0, index)
                params = replace(group.params, max_tokens=episode.max_tokens, seed=seed)
                draw = partial(self._calls.put, affinity=number)
                self._await(key, self._agents.begin(episode, group.problem.example, params, draw))

    def _await(self, key: Key, response: Future[Any]) -> None:
        self._asked.add(key)
        response.add_done_callback(lambda done: self._responses.put((key, done)))

    def _take_turns(self, loop: StepLoop, run_ahead: bool) -> list[Key]:
        if (self._drawing or self._calls.drawing) and not self._drawn:
            loop.advance(run_ahead=run_ahead)
        keys = []
        while self._drawn:
            done = self._drawn.popleft()
            key, drawn = self._drawing.pop(done), done.result()
            episodes, [turn] = self.groups[key[0]].episodes, drawn.samples
            if self._transcriber:
                turn = self._transcriber.with_tags(turn, drawn.prompt_ids)
            episodes[key[1]] = episodes[key[1]].after_drawing(turn)
            keys.append(key)
        return keys

    def _take_responses(self, wait: bool) -> list[Key]:
        keys: list[Key] = []
        with suppress(queue.Empty):
            while self._dialogue or self._agents:
                event, wait = self._responses.get(wait, IDLE_SECONDS), False
                if event is None:
                    continue
                key, done = event
                group, response = self.groups[key[0]], done.result()
                episode = group.episodes[key[1]]
                if self._dialogue is None:
                    episode = self._with_tags(response)
                    self._opened.remove(key)
                elif episode.awaits_reset:
                    episode = _after_reset(episode, response, self._dialogue, group.problem)
                elif episode.ending:
                    episode = _after_close(episode, response)
                    self._opened.remove(key)
                else:
                    episode = _after_response(episode, response, self._dialogue)
                group.episodes[key[1]] = episode
                self._asked.remove(key)
                keys.append(key)
        return keys

    def _with_tags(self, episode: Episode) -> Episode:
        """In an agent's last reply, which rewards read."""
        if not (self._transcriber and episode.calls):
            return episode
        reply = Sample(episode.token_ids, [], [], episode.text, episode.calls[-1].finish_reason)
        return replace(episode, text=self._transcriber.with_tags(reply, episode.context()).text)


def _after_reset(episode: Episode, response: Response, dialogue: Dialogue, problem: Problem) -> Episode:
    begun = replace(episode, awaits_reset=False, ending=response.ending, failure=response.failure)
    if begun.ending:
        return begun
    try:
        first = dialogue.first_prompt(problem.example, response.first_observation, begun.max_tokens)
    except RolloutError as error:
        return replace(begun, ending="environment_error", failure=str(error))
    if first is None:
        return begun
    return replace(
        begun,
        prompt=first.prompt,
        prompt_images=images_in(first.prompt),
        prompt_ids=first.prompt_ids.tolist(),
        max_tokens=first.max_tokens,
    )


def _after_close(episode: Episode, response: Response) -> Episode:
    closed = replace(
        episode,
        awaits_close=False,
        environment_reward=episode.environment_reward + response.reward,
        environment_state=response.state,
    )
    if response.failure and episode.ending != "error":
        return replace(closed, ending=response.ending, failure=response.failure)
    return closed


def _after_response(episode: Episode, response: Response, dialogue: Dialogue) -> Episode:
    answered = replace(
        episode,
        awaits_response=False,
        environment_reward=episode.environment_reward + response.reward,
        tool_errors=episode.tool_errors + response.tool_errors,
        ending=response.ending,
        failure=response.failure,
    )
    if answered.ending:
        return answered
    last_token = episode.token_ids[-1]
    try:
        token_ids = dialogue.chat.observation_ids(response.observations, last_token, episode.turns == 1)
    except RolloutError as error:  # an environment gave messages that the template cannot show
        return replace(answered, ending="environment_error", failure=str(error))
    return answered.after_observing(response.observations, token_ids)
