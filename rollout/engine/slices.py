"""Runs an engine a few steps at a time, for a driver in another process."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from rollout.engine.engine import Engine
from rollout.engine.scheduler.scheduler import Counters
from rollout.engine.scheduler.sequence import Drawn
from rollout.engine.text import EncodedPrompt
from rollout.images.stored import StoredImage
from rollout.types import Group, Prompt, Sample, SamplingParams

SLICE_STEPS = 16  # not a time, on which tensor-parallel ranks, or two runs, would not agree


@dataclass(frozen=True, eq=False)
class Submission:
    request_id: int
    prompt: EncodedPrompt
    params: SamplingParams
    first_sample: int
    begun: list[Sample] | None


@dataclass(frozen=True)
class SliceResult:
    ended: dict[int, Group]
    """Without their prompts, which the driver has."""
    gains: dict[int, list[Drawn]]
    counters: Counters


def with_prompt(group: Group, prompt_ids: list[int], images: tuple[StoredImage, ...]) -> Group:
    if images != group.samples[0].images:
        group = replace(group, samples=[replace(sample, images=images) for sample in group.samples])
    return replace(group, prompt_ids=prompt_ids)


class SliceRunner:
    """Requests go by the driver's ids."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._driver_ids: dict[int, int] = {}

    def submit(self, submissions: Iterable[Submission]) -> None:
        for submission in submissions:
            own_id = self._engine.submit(
                Prompt(submission.prompt.token_ids.tolist(), submission.prompt.images),
                submission.params,
                first_sample=submission.first_sample,
                begun=submission.begun,
            )
            self._driver_ids[own_id] = submission.request_id

    def run(self, watched: Mapping[int, list[int]]) -> SliceResult:
        """`watched` has the requests whose new tokens are wanted, and how many each sample has reported."""
        engine = self._engine
        prefilled = engine.counters.prefilled_tokens
        ended: dict[int, Group] = {}
        for _ in range(SLICE_STEPS):
            ended |= self._step()
            # A prefill can be slow, so it is the last step.
            if not engine.has_requests or engine.counters.prefilled_tokens > prefilled:
                break
        gains = {
            request_id: engine.progress(own_id, watched[request_id])
            for own_id, request_id in self._driver_ids.items()
            if request_id in watched
        }
        return SliceResult(ended, gains, engine.counters)

    def abort(self, request_ids: set[int]) -> SliceResult:
        """They come back with what they have drawn, and no step is taken."""
        ended = self._step() if self.discard(request_ids) else {}
        return SliceResult(ended, {}, self._engine.counters)

    def discard(self, request_ids: set[int]) -> int:
        """They come back with the next result. Returns how many had not come back yet."""
        own_ids = [own_id for own_id, request_id in self._driver_ids.items() if request_id in request_ids]
        for own_id in own_ids:
            self._engine.abort(own_id)
        return len(own_ids)

    def _step(self) -> dict[int, Group]:
        return {
            self._driver_ids.pop(own_id): with_prompt(group, [], ())
            for own_id, group in self._engine.step().items()
        }
