import signal

import pytest
import ray

from rollout import SamplingParams
from tests.models import random_prompts, tokens_of
from tests.reliability.live import strike

# Repeats go on with a prompt's numbering, and the lengths differ so that groups end in different slices.
PROMPTS = [*random_prompts([5, 40, 17, 90]), "Text", [{"role": "user", "content": "Chat"}], "Text"]
PARAMS = [
    SamplingParams(n=3, max_tokens=length, seed=7, ignore_eos=True, top_logprobs=2)
    for length in (4, 70, 20, 50, 36, 9, 36)
]


def assert_same(groups, expected):
    assert tokens_of(groups) == tokens_of(expected)
    for group, other in zip(groups, expected, strict=True):
        assert group.prompt_ids == other.prompt_ids
        for sample, theirs in zip(group.samples, other.samples, strict=True):
            assert (sample.text, sample.finish_reason) == (theirs.text, theirs.finish_reason)
            assert sample.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
            assert [[*top] for top in sample.top_logprobs] == [[*top] for top in theirs.top_logprobs]


def in_worker(workers, function, *arguments, rank=-1):
    return ray.get(workers.replicas.handles[rank].__ray_call__.remote(function, *arguments))


def kill_in_step(workers, after_steps, rank=-1):
    in_worker(workers, strike, "step", signal.SIGKILL, after_steps, rank=rank)
