"""Any sequence of calls works, does nothing or is refused, and what comes out is right."""

import itertools
from contextlib import contextmanager, nullcontext

import pytest
import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from rollout import Engine, RolloutError, SamplingParams
from rollout.engine.scheduler.tables import PREFILL_ROW
from tests.models import load_reference, random_prompts, reference_logprobs, run_to_end

[STEM] = random_prompts([50])
# They share prefixes and end on both sides of page edges.
PROMPTS = st.sampled_from([STEM[:length] for length in (1, 16, 17, 33, 50)] + [[7, *STEM[:31]]])
PARAMS = st.builds(
    SamplingParams,
    n=st.integers(1, 9),
    max_tokens=st.sampled_from([1, 5, 30]),
    temperature=st.sampled_from([0, 1]),
    seed=st.integers(0, 3),
)
MODELS = st.integers(0, 2)
TAGS = {"weights", "kv_cache"}


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, engine, references, tolerance):
        """One engine serves every run, since starting one on a GPU takes seconds."""
        super().__init__()
        self.engine, self.references, self.tolerance = engine, references, tolerance
        self.asleep, self.has_weights = set(), False
        self.open = {}
        self.model_of_version = {}
        self.update(0)

    @property
    def is_ready(self):
        return self.has_weights and not self.asleep

    @contextmanager
    def refused_unless(self, allowed):
        with nullcontext() if allowed else pytest.raises(RolloutError):
            yield

    def weights(self, model):
        return list(self.references[model].named_parameters())

    def check(self, group, prompt, params, aborted=False):
        assert group.prompt_ids == prompt
        assert len(group.samples) == params.n
        for sample in group.samples:
            assert sample.finish_reason in ("stop", "length", *["abort"] * aborted)
            assert sample.finish_reason != "length" or len(sample.token_ids) == params.max_tokens
            assert sample.weight_versions == sorted(sample.weight_versions)
            versions = torch.tensor(sample.weight_versions)
            for version in set(sample.weight_versions):
                expected = reference_logprobs(
                    self.references[self.model_of_version[version]], prompt, sample.token_ids
                )
                assert (expected - torch.tensor(sample.logprobs))[
                    versions == version
                ].abs().max() < self.tolerance

    def collect(self, ended):
        for request, group in ended.items():
            self.check(group, *self.open.pop(request))  # a second ending would raise KeyError

    @rule(prompts=st.lists(PROMPTS, min_size=1, max_size=3), params=PARAMS)
    def generate(self, prompts, params):
        with self.refused_unless(self.is_ready):
            for group, prompt in zip(self.engine.generate(prompts, params), prompts, strict=True):
                self.check(group, prompt, params)
                assert {*itertools.chain(*(each.weight_versions for each in group.samples))} == {
                    self.engine.weight_version
                }

    @rule(prompt=PROMPTS, params=PARAMS, steps=st.sampled_from([0, 2, 12]))
    def submit(self, prompt, params, steps):
        with self.refused_unless(self.is_ready):
            self.open[self.engine.submit(prompt, params)] = prompt, params, False
            self.step(steps)

    @rule(count=st.integers(1, 8))
    def step(self, count):
        for _ in range(count):
            if self.engine._requests.ended or self.is_ready:
                self.collect(self.engine.step())
            else:
                with pytest.raises(RolloutError):
                    self.engine.step()

    @precondition(lambda self: self.open)
    @rule(choice=st.integers(0, 99))
    def abort(self, choice):
        request = list(self.open)[choice % len(self.open)]
        self.engine.abort(request)
        self.open[request] = *self.open[request][:2], True

    @rule(level=st.sampled_from([1, 2]), then_wake=st.booleans())
    def sleep(self, level, then_wake):
        self.engine.sleep(level)
        self.asleep, self.has_weights = set(TAGS), self.has_weights and level == 1
        if then_wake:
            self.wake(TAGS)

    @rule(tags=st.sets(st.sampled_from(sorted(TAGS))))
    def wake(self, tags):
        self.engine.wake_up(sorted(tags))
        self.asleep -= tags

    @rule(model=MODELS)
    def update(self, model):
        with self.refused_unless("weights" not in self.asleep):
            self.model_of_version[self.engine.update_weights(iter(self.weights(model)))] = model
            self.has_weights = True

    @precondition(lambda self: not self.is_ready)
    @rule(model=MODELS)
    def make_ready(self, model):
        self.wake(TAGS)
        if not self.has_weights:
            self.update(model)

    @rule(
        model=MODELS,
        count=st.integers(0, 20),
        ending=st.sampled_from(["short", "misshapen", "crash"]),
        streamed=st.booleans(),
    )
    def fail_an_update(self, model, count, ending, streamed):
        def stream():
            yield from self.weights(model)[:count]
            if ending == "misshapen":
                yield "model.norm.weight", torch.ones(1)
            if ending == "crash" and streamed:
                raise RolloutError("the sender broke down")

        version = self.engine.weight_version
        with pytest.raises(RolloutError):
            self.engine.update_weights(stream() if streamed else list(stream()))
        assert self.engine.weight_version == version
        if streamed and count and "weights" not in self.asleep:
            self.has_weights = False

    @rule(prompt=st.sampled_from([[], [10**6], [1] * 500, "text"]))
    def ask_the_absurd(self, prompt):
        with pytest.raises(RolloutError):
            self.engine.generate([STEM, prompt])

    @rule()
    def reset_prefix_cache(self):
        self.engine.reset_prefix_cache()

    @invariant()
    def the_output_is_the_committed_weights(self):
        assert self.engine.is_ready == self.is_ready
        assert self.engine.is_sleeping == bool(self.asleep)
        self.generate([STEM[:35]], SamplingParams(max_tokens=2, seed=0))

    @invariant()
    def every_page_is_accounted_for(self):
        scheduler = self.engine._scheduler
        rows = [*scheduler._slots.sequences, *([PREFILL_ROW] if scheduler._prefill else [])]
        pool, held = scheduler.space.pages, [scheduler._pages.held_by(row) for row in rows]
        holders = torch.bincount(torch.tensor([0, *itertools.chain(*held)]), minlength=pool.count + 1)[1:]
        assert holders.tolist() == pool._holders[1:].tolist()
        assert sorted([*pool._free, *pool._idle]) == ((holders == 0).nonzero()[:, 0] + 1).tolist()

    def teardown(self):
        self.make_ready(0)
        self.collect(run_to_end(self.engine))
        assert not self.open
        self.every_page_is_accounted_for()


@pytest.mark.thorough
def test_any_sequence_of_calls(tiny, device):
    references = [load_reference(tiny(seed=each)) for each in range(3)]
    # On a GPU, fp16 keeps rounding far below the error that wrong weights or KV cause, which is about 1.
    dtype, tolerance = ("float16", 0.05) if device == "cuda" else ("float32", 1e-3)
    sizes = {"max_model_len": 96, "kv_cache_tokens": 400, "max_batch_size": 12, "prefill_chunk_tokens": 24}
    with Engine(tiny(), device=device, dtype=dtype, poison_on_wake=True, **sizes) as engine:
        options = settings(
            max_examples=30,
            stateful_step_count=30,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        run_state_machine_as_test(seed(0)(lambda: Lifecycle(engine, references, tolerance)), settings=options)
        assert engine.counters.preemptions > 0
        assert engine.counters.cached_tokens > 0
