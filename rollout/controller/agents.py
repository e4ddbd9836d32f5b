"""Runs a user's agent: a process, a key and a recorder for each episode."""

from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from dataclasses import replace

from rollout.config import TrainConfig
from rollout.controller.task import Task
from rollout.data.examples import Example
from rollout.episodes.dialogue import in_thread
from rollout.episodes.episode import Episode
from rollout.episodes.instance import row_of
from rollout.episodes.processes import CallFailed, Host
from rollout.episodes.sources import start_host
from rollout.server.call_queue import Draw
from rollout.server.endpoint import Endpoint
from rollout.server.recorder import Recorder
from rollout.types import SamplingParams


@contextmanager
def start_agents(config: TrainConfig, task: Task) -> Iterator["Agents"]:
    """Leaving it ends every episode that is still open."""
    context = task.context_length
    codec = config.text_codec(most_tokens=context)
    codec.pin_time(task.started)
    with closing(Endpoint(config.model.path, codec, context)) as endpoint:
        host = start_host(config, task.episode_code, endpoint.at_import)
        with closing(Agents(config, host, endpoint, codec.eos_ids)) as agents:
            yield agents


class Agents:
    def __init__(
        self, config: TrainConfig, host: Host, endpoint: Endpoint, turn_ends: frozenset[int]
    ) -> None:
        self.max_open = config.episodes.max_open
        self.note = (
            f"The agent {host.outline.agent} gets this run's model and sampling settings, whatever it asks "
            f"for: {config.sampling.max_tokens} tokens a call, in a context of {config.engine.max_model_len}"
        )
        self._config = config
        self._host = host
        self._endpoint = endpoint
        self._turn_ends = turn_ends
        self._running: set[Future[Episode]] = set()

    def begin(
        self,
        episode: Episode,
        example: Example,
        params: SamplingParams,
        draw: Draw,
    ) -> Future[Episode]:
        """The episode, once it has ended. `params` have a seed for it alone, and `draw` samples a call."""
        options, max_calls = self._config.data.chat_template_options, self._config.episodes.max_calls
        recorder = Recorder(episode, params, options, max_calls, self._turn_ends, draw)
        ended = in_thread(lambda: self._run(recorder, example))
        self._running.add(ended)
        ended.add_done_callback(self._running.discard)
        return ended

    def close(self) -> None:
        self._host.close()
        wait(self._running.copy())  # they still need the endpoint

    def _run(self, recorder: Recorder, example: Example) -> Episode:
        timeout_s, reward, problem = self._config.episodes.timeout_s, 0.0, None
        with closing(self._host.fork()) as process, self._endpoint.admitting(recorder) as access:
            try:
                # Hundreds of forks take a while, and that is not the agent's time.
                process.ask(self._config.recovery.start_timeout_s, "take_access", access)
                recorder.restart_clock()
                arguments = row_of(example), "environment" in self._config.all_rewards
                reward = process.run(lambda: timeout_s - recorder.idle_seconds, "run_agent", *arguments)
            except TimeoutError:
                problem = f"neither called the model nor returned in {timeout_s:g} s (episodes.timeout_s)"
            except CallFailed as error:
                problem = str(error)
        episode = replace(recorder.episode, awaits_reset=False, awaits_close=False)
        if episode.ending == "error":
            return episode
        if problem is None and episode.calls:
            return replace(episode, ending="finished", environment_reward=reward)
        failure = f"{self._host.outline.agent} {problem or 'returned without a reply from the model'}"
        if recorder.refusal:
            failure += f". Its last request was refused: {recorder.refusal['message'].rstrip('.')}"
        return replace(episode, ending=recorder.ending_of_failure, failure=failure)
