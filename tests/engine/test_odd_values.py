"""Whatever a request holds, it is refused at the door or it runs. Other requests never notice."""

from contextlib import closing
from dataclasses import fields, replace
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

from rollout import Engine, RolloutError, Sample, SamplingParams
from rollout.workers.threaded import EngineThread
from tests.models import VOCAB, leaked_pages, tokens_of

pytestmark = pytest.mark.usefixtures("one_thread")

PARAMS = SamplingParams(n=2, max_tokens=4, seed=0)
BEGUN = Sample([5, 6], [-1.0, -1.0], [0, 0], "", "abort")
ODD_VALUES = [
    *(None, True, False, object(), "", "1", "yes", "\ud800", "x" * 40, b"ab", 0j, 1j),
    *(-1, 0, 1, 2**31 - 1, 2**31, 2**64, 10**400, -0.0, 0.5, 1e-9, 1e-6, 1e6, float("nan"), float("inf")),
    *(Fraction(1, 3), Fraction(1, 10**400), Fraction(10**400), Decimal(0), Decimal("0.5"), Decimal("sNaN")),
    *(np.True_, np.int8(3), np.uint64(3), np.float16(0), np.float32(1e-6), np.longdouble(0.5)),
    *(np.array(0), np.zeros(1), np.zeros(2), np.zeros((1, 1)), np.array([1, 2], np.uint8), np.zeros(0)),
    *(torch.tensor(0), torch.tensor(True), torch.zeros(2), torch.zeros(1, requires_grad=True)),
    *([], [0], [None, None], [VOCAB - 1] * 2, [VOCAB, 1], [2**64, 1], {1: 2}, {1, 2}, "ab", "éé"),
    [{"role": "user", "content": "long enough to pass the budget"}] * 2,
]


@pytest.fixture(scope="module")
def engine(tiny):
    return Engine(tiny(tokenizer=True), device="cpu", max_model_len=32)


def assert_refused_or_harmless(engine, submit):
    expected = tokens_of(engine.generate([[1, 2, 3]], PARAMS))
    for value in ODD_VALUES:
        try:
            odd = submit(value)
        except RolloutError:
            assert not engine.has_requests
            continue
        other, ended = engine.submit([1, 2, 3], PARAMS), {}
        for _ in range(40):
            ended |= engine.step()
        assert ended.keys() == {odd, other}, value
        assert tokens_of([ended[other]]) == expected
        assert {sample.finish_reason for sample in ended[odd].samples} <= {"stop", "length"}
        assert leaked_pages(engine) == 0


@pytest.mark.parametrize("name", [field.name for field in fields(SamplingParams)])
def test_in_the_sampling_params(engine, name):
    assert_refused_or_harmless(engine, lambda value: engine.submit([4], replace(PARAMS, **{name: value})))


@pytest.mark.parametrize("name", ["token_ids", "logprobs", "weight_versions", "top_logprobs"])
def test_in_a_begun_sample(engine, name):
    def submit(value):
        return engine.submit([4], PARAMS, begun=[BEGUN, replace(BEGUN, **{name: value})])

    assert_refused_or_harmless(engine, submit)


def test_as_the_first_sample(engine):
    assert_refused_or_harmless(engine, lambda value: engine.submit([4], PARAMS, first_sample=value))


def test_small_numpy_integers_do_not_wrap_around(engine):
    plain = engine.submit([4], PARAMS, first_sample=255)
    small = engine.submit([4], replace(PARAMS, n=np.uint8(2)), first_sample=np.uint8(255))
    ended = {request: group for _ in range(10) for request, group in engine.step().items()}
    assert tokens_of([ended[small]]) == tokens_of([ended[plain]])


@pytest.mark.parametrize("flag", ["ignore_eos", "prompt_logprobs", "filtered_logprobs"])
@pytest.mark.parametrize("value", ["false", "0", "", "yes", 2, float("nan"), [1, 0], np.zeros(2)])
def test_what_is_no_flag_is_refused(flag, value):
    with pytest.raises(RolloutError, match=rf"{flag} cannot be .* default is False"):
        SamplingParams(**{flag: value})


@pytest.mark.parametrize(
    ("name", "given", "plain"),
    [
        ("ignore_eos", 1, True),
        ("ignore_eos", None, False),
        ("ignore_eos", np.True_, True),
        ("prompt_logprobs", None, False),
        ("filtered_logprobs", np.True_, True),
        ("filtered_logprobs", 0, False),
        ("temperature", torch.tensor(0.0), 0.0),
        ("temperature", np.float32(1e-6), 1e-6),
        ("top_p", Fraction(1, 2), 0.5),
        ("seed", np.uint64(2**63), 2**63),
        ("stop", None, ()),
    ],
)
def test_other_types_are_kept_as_plain_values(name, given, plain):
    kept = getattr(SamplingParams(**{name: given}), name)
    assert (type(kept), kept) == (type(plain), plain)


def test_a_failing_progress_callback_ends_its_own_request_alone(engine):
    params = replace(PARAMS, max_tokens=20, ignore_eos=True)
    expected = tokens_of(engine.generate([[1, 2, 3]], params))
    with closing(EngineThread(engine)) as thread:
        queued = thread.call(  # from its own thread, so that no step comes between the two
            lambda: (thread.generate([4], params, lambda _: 1 / 0), thread.generate([1, 2, 3], params))
        )
        failing, other = queued.result()
        assert isinstance(failing.exception(30), ZeroDivisionError)
        assert tokens_of([other.result(30)]) == expected
    assert leaked_pages(engine) == 0
