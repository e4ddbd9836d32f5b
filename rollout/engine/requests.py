"""Requests: checked on the way in, split into sequences, and gathered again into groups."""

import hashlib
import itertools
import json
import operator
from collections import Counter, abc
from collections.abc import Iterable, KeysView, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollout.engine.continuation import StopWatcher
from rollout.engine.image_input import ImageInput
from rollout.engine.scheduler.sequence import Sequence
from rollout.engine.text import EncodedPrompt, TextCodec
from rollout.errors import PromptTooLong, RolloutError, require_integer
from rollout.grammar.lark import json_grammar
from rollout.ops.batches import PromptScores
from rollout.types import AnyPrompt, Group, Sample, SamplingParams


@dataclass
class Request:
    id: int
    sequences: list[Sequence]
    unfinished: int
    first_sample: int
    seed: int

    @property
    def prompt(self) -> EncodedPrompt:
        first = self.sequences[0]
        return EncodedPrompt(first.prompt, first.images.images if first.images else ())

    @property
    def seeded(self) -> SamplingParams:
        params = self.sequences[0].params
        return replace(params, seed=self.seed) if params.seed is None else params


class Requests:
    def __init__(
        self,
        text: TextCodec,
        images: ImageInput,
        max_model_len: int,
        entropy: int,
        recorded_experts: tuple[int, int] | None,
    ) -> None:
        """Requests without a seed get one from `entropy`, which tensor-parallel ranks share."""
        self._entropy = entropy
        self._recorded_experts = recorded_experts
        self.open: dict[int, Request] = {}
        self.ended: dict[int, Group] = {}
        self._text, self._images = text, images
        self._max_model_len = max_model_len
        self._ids = itertools.count()
        self._last_listed: tuple[np.ndarray, list[int]] = np.empty(0), []

    def create_all(
        self, prompts: Iterable[AnyPrompt], params: SamplingParams | abc.Sequence[SamplingParams] | None
    ) -> list[Request]:
        """A prompt that comes again goes on with the numbering of its samples."""
        prompts = list_prompts(prompts)
        settings = params if isinstance(params, abc.Sequence) else [params] * len(prompts)
        if len(settings) != len(prompts):
            raise RolloutError(
                f"Got {len(settings)} params for {len(prompts)} prompts. Give one, or one each."
            )
        requests = []
        numbered: Counter[bytes] = Counter()
        for index, (prompt, setting) in enumerate(zip(prompts, settings, strict=True)):
            try:
                if index == 0 or prompt is not prompts[index - 1]:  # trainers repeat a prompt for each sample
                    encoded = self._text.encode_with_images(prompt)
                key = encoded.key()
                requests.append(self.create(encoded, setting, numbered[key]))
            except RolloutError as error:
                raise RolloutError(f"prompts[{index}]: {error}") from None
            numbered[key] += len(requests[-1].sequences)
        return requests

    def create(
        self,
        encoded: EncodedPrompt,
        params: SamplingParams | None,
        first_sample: int,
        begun: list[Sample] | None = None,
    ) -> Request:
        """Check and build a request. It has no effect until it is put in `open`."""
        if params is not None and not isinstance(params, SamplingParams):
            raise RolloutError(f"params must be a SamplingParams, not a {type(params).__name__}.")
        params = params or SamplingParams()
        require_integer("first_sample", first_sample, 0)
        first_sample = int(first_sample)  # a numpy integer would wrap around
        prompt = encoded.token_ids
        require_room(len(prompt), self._max_model_len)
        images = self._images.layout_of(encoded)
        for token in params.stop_token_ids:
            require_integer("Each of stop_token_ids", token, 0, self._text.vocab_size - 1)
        stop_tokens = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._text.eos_ids)
        prompt_hash = hash_of(encoded)
        prompt_key = int(prompt_hash[:8], 16) >> 1  # fits an int32
        request_id = next(self._ids)
        seed = derive_key(self._entropy, request_id) if params.seed is None else params.seed
        scores = PromptScores(prompt[1:], params.top_logprobs) if params.prompt_logprobs else None
        watched = self._text.continuation(prompt, params.stop) if params.stop else None
        schema = params.json_schema
        grammar = json_grammar(json.loads(schema)) if isinstance(schema, str) else params.grammar
        compiled = None if grammar is None else self._text.grammars.compile(grammar)
        sequences = [
            Sequence(
                request_id,
                prompt,
                prompt_key,
                params,
                key=sample_key(seed, prompt_hash, index),
                max_tokens=min(params.max_tokens, self._max_model_len - len(prompt)),
                stop_tokens=stop_tokens,
                hits_stop_text=StopWatcher(watched) if watched else None,
                prompt_scores=scores,
                matcher=None if compiled is None else compiled.new_matcher(),
                images=images,
            )
            for index in range(first_sample, first_sample + params.n)
        ]
        if begun is not None:
            if not isinstance(begun, list) or len(begun) != params.n:
                raise RolloutError(f"begun must be a list of n={params.n} samples.")
            for sequence, sample in zip(sequences, begun, strict=True):
                self._go_on_from(sequence, sample)
        return Request(request_id, sequences, len(sequences), first_sample, seed)

    def _go_on_from(self, sequence: Sequence, sample: Sample) -> None:
        if not isinstance(sample, Sample) or sample.finish_reason != "abort":
            raise RolloutError("Only a Sample that was aborted can go on.")
        try:
            token_ids = [operator.index(token) for token in sample.token_ids]
            constrained_at = [operator.index(place) for place in sample.constrained_at]
            lengths = len(sample.logprobs), len(sample.weight_versions), len(sample.top_logprobs)
        except TypeError:
            raise RolloutError(
                "A begun sample must hold lists, and its token ids must be integers."
            ) from None
        count = len(token_ids)
        require_integer("The number of begun tokens", count, 0, sequence.max_tokens - 1)
        if lengths != (count, count, count if sequence.params.top_logprobs else 0):
            raise RolloutError("A begun sample's lists must have one entry for each token.")
        sequence.token_ids = self._text.encode(token_ids).tolist() if count else []
        sequence.logprobs, sequence.weight_versions = [*sample.logprobs], [*sample.weight_versions]
        sequence.top_logprobs, sequence.constrained_at = [*sample.top_logprobs], constrained_at
        if sequence.matcher:
            sequence.matcher.go_on_from(sequence.token_ids)
        if self._recorded_experts and count and sample.experts is not None:
            shape = (len(sequence.prompt) + count - 1, *self._recorded_experts)
            if not isinstance(sample.experts, np.ndarray) or sample.experts.shape != shape:
                raise RolloutError(f"A begun sample's experts must be an array of shape {shape}.")
            sequence.experts = sample.experts.astype(np.int16)
        if sequence.params.stop:
            watched = self._text.continuation(sequence.prompt, sequence.params.stop)
            sequence.hits_stop_text = StopWatcher(watched, sequence.token_ids)

    def collect(self, finished: list[Sequence]) -> None:
        for sequence in finished:
            request = self.open.get(sequence.request_id)
            if request is None:  # its caller has gone
                continue
            request.unfinished -= 1
            if request.unfinished == 0:
                samples = [self._as_sample(each) for each in request.sequences]
                scores = sequence.prompt_scores
                scored = (scores.logprobs, scores.alternatives) if scores else ()
                self.ended[request.id] = Group(self._as_list(sequence.prompt), samples, *scored)
                del self.open[request.id]

    def _as_list(self, prompt: np.ndarray) -> list[int]:
        """A prompt's requests often end together, and copying a list is far cheaper than making one."""
        if not np.array_equal(prompt, self._last_listed[0]):
            self._last_listed = prompt, prompt.tolist()
        return self._last_listed[1].copy()

    def _as_sample(self, sequence: Sequence) -> Sample:
        assert sequence.finish_reason is not None
        text = self._text.decode(sequence.token_ids, sequence.params.stop, sequence.prompt)
        return Sample(
            sequence.token_ids,
            sequence.logprobs,
            sequence.weight_versions,
            text,
            sequence.finish_reason,
            sequence.top_logprobs,
            experts=sequence.experts,
            temperature=sequence.params.temperature or 1.0,
            filters=sequence.params.filters,
            images=sequence.images.images if sequence.images else (),
            constrained_at=sequence.constrained_at,
        )


def list_prompts(prompts: Any) -> list[Any]:
    """Refuses what would iterate over something other than its prompts, or in no fixed order."""
    kind = type(prompts).__name__
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):  # or a data frame
        raise RolloutError(
            f"generate takes a list of prompts, and the keys of this {kind} are not prompts. Give the "
            "entry that holds them, such as a tokenizer's ['input_ids'], or [[message]] for one message."
        )
    if isinstance(prompts, Set) and not isinstance(prompts, KeysView):
        raise RolloutError(f"A {kind} has no order to match the results with. Give the prompts as a list.")
    is_one = isinstance(prompts, str | bytes | bytearray) or getattr(prompts, "ndim", None) == 0
    if is_one or not isinstance(prompts, Iterable):
        raise RolloutError("generate takes a list of prompts. Put a single prompt in a list.")
    return list(prompts)


def require_room(prompt_length: int, max_model_len: int) -> None:
    if prompt_length >= max_model_len:
        raise PromptTooLong(
            f"A prompt of {prompt_length} tokens leaves no room in the context length of {max_model_len}. "
            "Shorten it, or raise max_model_len if the model allows."
        )


def hash_of(prompt: EncodedPrompt) -> str:
    return hashlib.sha256(prompt.key()).hexdigest()


def sample_key(seed: int, prompt_hash: str, number: int) -> int:
    return derive_key(seed, prompt_hash, number)


def derive_key(*parts: int | str) -> int:
    """64 bits that depend on these parts alone, in any process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8])
