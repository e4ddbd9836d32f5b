"""What the engine draws, against distributions made by transformers' own logits warpers."""

import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rollout import Engine, SamplingParams
from tests.models import VOCAB, load_reference, reference_logits

PROMPT = [5, 6, 7]
DRAWS = 4000
SETTINGS = [
    {},
    {"temperature": 0.5},
    {"temperature": 2.0},
    {"top_k": 10},
    {"top_p": 0.7},
    {"min_p": 0.1},
    {"temperature": 1.3, "top_k": 40, "top_p": 0.8, "min_p": 0.15},
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def engine(request, tiny):
    # float16 keeps the GPU's logits close enough to the reference for the filters to agree.
    dtype = "float16" if request.param == "cuda" else "float32"
    with Engine(tiny("llama"), device=request.param, dtype=dtype) as engine:
        yield engine


def expected_probabilities(tiny, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    logits = reference_logits(load_reference(tiny("llama")), PROMPT, [0]) / temperature
    for warper in (TopKLogitsWarper(top_k or VOCAB), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        logits = warper(None, logits)
    return logits[0].double().softmax(0)


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
@pytest.mark.thorough
def test_chi_square(engine, tiny, setting):
    params = SamplingParams(n=DRAWS, max_tokens=1, seed=0, filtered_logprobs=True, **setting)
    samples = engine.generate([PROMPT], params)[0].samples
    tokens = torch.tensor([sample.token_ids[0] for sample in samples])
    probabilities = expected_probabilities(tiny, **setting)
    counts, expected = tokens.bincount(minlength=VOCAB).double(), probabilities * DRAWS
    assert counts[expected == 0].sum() == 0

    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    bins = [
        [*each[common].tolist(), *([each[rare].sum().item()] if rare.any() else [])]
        for each in (counts, expected)
    ]
    assert stats.chisquare(*bins).pvalue > 0.001
    if engine.device.type == "cpu":
        logprobs = [sample.logprobs[0] for sample in samples]
        assert logprobs == pytest.approx(probabilities[tokens].log().tolist(), abs=1e-3)


def test_noise_is_independent_between_positions_and_samples(engine):
    # At this temperature every token is equally likely, so only the noise decides.
    params = SamplingParams(n=200, temperature=1e6, max_tokens=20, ignore_eos=True, seed=0)
    tokens = torch.tensor([sample.token_ids for sample in engine.generate([PROMPT], params)[0].samples]) % 8
    for first, second in ((tokens[:, 0::2], tokens[:, 1::2]), (tokens[0::2], tokens[1::2])):
        assert stats.chisquare((first * 8 + second).flatten().bincount(minlength=64)).pvalue > 0.001
