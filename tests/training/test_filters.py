"""With top_k, top_p or min_p, the gradient is that of the distribution that was sampled."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rollout import Engine, RolloutError, SamplingParams, TokenSequence
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare
from rollout.controller.migrate import upgrade_config, upgrade_run
from rollout.training import head
from rollout.training.filters import lowest_kept_logits
from tests.jobs import tiny_job
from tests.models import TOKENIZER_SIZE, load_reference, random_prompts
from tests.training.conftest import ScoredGroup
from tests.training.plain_filters import kept_by
from tests.training.test_gradients import kept_gradients, train_and_keep_gradients

PARAMS = SamplingParams(n=3, max_tokens=6, seed=0, temperature=0.7, top_k=40, top_p=0.7)
SAMPLING = ["sampling.temperature=0.7", "sampling.top_k=40", "sampling.top_p=0.7"]
UNCLIPPED = "trainer.max_grad_norm=1e9"


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("llama", tokenizer=True)


@pytest.fixture(scope="module")
def drawn(folder):
    """Groups, the same with the engine's filtered log-probs, and unfiltered ones."""
    all_params = PARAMS, replace(PARAMS, filtered_logprobs=True), replace(PARAMS, top_k=0, top_p=1.0)
    with Engine(folder, device="cpu", max_model_len=64) as engine:
        return [engine.generate(random_prompts([3, 9]), params) for params in all_params]


def sequences_of(groups):
    return [
        TokenSequence.from_sample(group.prompt_ids, sample, advantages=place - 0.8)
        for group in groups
        for place, sample in enumerate(group.samples)
    ]


def plain_scores(model, sequence, params=PARAMS):
    """Its targets' filtered log-probs, their unfiltered ones, and the entropies."""
    ids = torch.tensor(sequence.token_ids)
    logits = model(ids[None, :-1]).logits[0, sequence.target_places - 1] / params.temperature
    targets, drawable = ids[sequence.target_places, None], logits[:, :TOKENIZER_SIZE]
    kept = drawable.masked_fill(~kept_by(params, drawable), -torch.inf)
    filtered, full = (each.log_softmax(1).gather(1, targets)[:, 0] for each in (kept, logits))
    return filtered, full, torch.distributions.Categorical(logits=drawable).entropy()


def gradients_of(model, losses):
    torch.cat(losses).mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def step_on(policy, sequences, loss=None):
    gradients = kept_gradients(policy)
    policy.forward_backward(sequences, loss)
    return policy.optim_step(), gradients


@pytest.mark.parametrize(
    "filters",
    [{"top_p": 0.9}, {"top_k": 20}, {"min_p": 0.05}, {"top_k": 500, "top_p": 0.95, "min_p": 0.001}],
)
def test_the_kept_tokens_are_transformers_at_a_large_vocabulary(device, filters):
    """From a row that needs every token sorted to one that keeps a single token."""
    spreads = torch.tensor([0.5, 2, 3.5, 5, 40])[:, None]
    logits = (spreads * torch.randn(5, 151_936, generator=torch.Generator().manual_seed(0))).to(device)
    params = SamplingParams(**filters)
    cutoffs = lowest_kept_logits(logits, logits.logsumexp(1), params.filters)
    differing = (logits >= cutoffs[:, None]) != kept_by(params, logits)
    assert (logits.softmax(1) * differing).sum(1).max() < 2e-5  # a sum in float32 may end a token off


@pytest.mark.parametrize("cap", [None, 2.0])
def test_a_target_that_the_filters_would_now_drop_is_kept_with_all_likelier_tokens(monkeypatch, device, cap):
    monkeypatch.setattr(head, "LOGITS_PER_SLICE", 3 * 50)
    torch.manual_seed(0)
    linear, hidden = torch.nn.Linear(8, 50).to(device), torch.randn(20, 8).to(device).requires_grad_()
    targets, upstream = torch.randint(50, [20], device=device), [*torch.randn(2, 20, device=device)]
    params = SamplingParams(top_p=0.6)
    ours = head.Head(linear, 0.7, cap=cap, filters=params.filters)(hidden, targets)[:2]
    logits = (cap * (linear(hidden) / cap).tanh() if cap else linear(hidden)) / 0.7
    is_kept = kept_by(params, logits) | (logits >= logits.gather(1, targets[:, None]))
    assert (is_kept != kept_by(params, logits)).any()
    filtered, whole = (
        torch.distributions.Categorical(logits=each) for each in (logits.where(is_kept, -torch.inf), logits)
    )
    plain, inputs = (filtered.log_prob(targets), whole.entropy()), (hidden, *linear.parameters())
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (ours, plain)))


def test_a_loss_gets_the_log_probs_that_the_engine_sampled_with(build, folder, drawn):
    def distance(batch):
        return (batch.logprobs - batch.advantages).abs()

    sequences = [
        each.with_columns(advantages=filtered.logprobs)
        for each, filtered in zip(sequences_of(drawn[0]), sequences_of(drawn[1]), strict=True)
    ]
    metrics = build(f"model.path={folder}").evaluate(sequences, distance)
    assert metrics["loss"] < 1e-5 and metrics["kept_probability"] < 0.8


def test_each_sample_has_the_gradient_of_its_own_filters(build, folder, drawn):
    model, losses = load_reference(folder), []
    filtered, unfiltered = sequences_of(drawn[0]), sequences_of(drawn[2])
    for each in filtered + unfiltered:
        losses.append(-torch.tensor(each.advantages) * plain_scores(model, each)[0 if each.filters else 1])
    policy = build(f"model.path={folder}", "sampling.min_p=0.5", UNCLIPPED)
    metrics, found = step_on(policy, filtered + unfiltered)
    torch.testing.assert_close(found, gradients_of(model, losses), rtol=1e-3, atol=1e-5)
    assert metrics["mismatch/logprob_abs_max"] < 1e-4


@pytest.mark.parametrize("is_fused", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_runs_step_follows_its_sampling_settings(build, folder, drawn, request, device, is_fused):
    dtype = request.getfixturevalue("fused_dtype") if is_fused else "float32"
    [group, _] = drawn[0]
    samples = [replace(sample, filters=None, temperature=None) for sample in group.samples]  # as an episode's
    settings = [f"model.path={folder}", f"model.dtype={dtype}", "algorithm.advantage=centred", UNCLIPPED]
    groups, model = [ScoredGroup(group.prompt_ids, samples, [0.0, 3.0, 0.0])], load_reference(folder)
    _, found = train_and_keep_gradients(build(*settings, *SAMPLING), groups)
    pairs = zip([1, -2, 1], sequences_of([group]), strict=True)
    expected = gradients_of(model, [sign * plain_scores(model, each)[0] for sign, each in pairs])
    for name, exact in expected.items():  # in bfloat16, a few tokens at the edge are kept differently
        assert (found[name] - exact).norm() < (1e-4 if dtype == "float32" else 0.2) * exact.norm(), name


def test_the_ratio_the_kl_and_the_entropy_stay_those_of_the_whole_distributions(build, tiny, folder, drawn):
    other, model, losses, kls = tiny("llama", seed=1, tokenizer=True), load_reference(folder), [], []
    reference, sequences = load_reference(other), []
    for each in sequences_of(drawn[0]):
        filtered, full, entropies = plain_scores(model, each)
        old = full.detach() + torch.linspace(-0.4, 0.4, len(full))
        sequences.append(each.with_columns(old_logprobs=old))
        logprobs = full.detach() + (filtered - filtered.detach())
        ratios, advantages = (logprobs - old).exp(), torch.tensor(each.advantages)
        kls.append((logprobs - plain_scores(reference, each)[1].detach()).square() / 2)
        gains = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
        losses.append(-gains + 0.1 * kls[-1] - 0.2 * entropies)
    terms = ["algorithm.kl_coef=0.1", "algorithm.kl_estimator=k2", "algorithm.entropy_coef=0.2"]
    policy = build(
        f"model.path={folder}", f"reference.path={other}", "algorithm.importance_cap=null", UNCLIPPED, *terms
    )
    metrics, found = step_on(policy, sequences)
    assert metrics["train/kl"] == pytest.approx(torch.cat(kls).mean().item(), rel=1e-4)
    assert metrics["train/clip_fraction"] > 0
    torch.testing.assert_close(found, gradients_of(model, losses), rtol=1e-3, atol=1e-5)


def test_cross_entropy_and_an_uncorrected_loss_take_no_notice_of_filters(build, folder, drawn):
    sequences, policy = sequences_of(drawn[0]), build(f"model.path={folder}", *SAMPLING)
    unfiltered = [replace(each, filters=SamplingParams().filters) for each in sequences]
    assert policy.evaluate(sequences, "cross_entropy") == policy.evaluate(unfiltered, "cross_entropy")
    assert policy.evaluate(sequences, "cispo")["loss"] != policy.evaluate(unfiltered, "cispo")["loss"]
    uncorrected = build(f"model.path={folder}", *SAMPLING, "algorithm.correct_filters=false")
    assert uncorrected.evaluate(sequences, "cispo") == policy.evaluate(unfiltered, "cispo")


def test_a_trainer_that_cannot_filter_is_refused(build, tiny, folder, drawn, tmp_path):
    own = "trainer.class_path=tests.policy.plain.PlainTrainer"
    with pytest.raises(RolloutError, match="supports_filters = True, which PlainTrainer lacks"):
        build(f"model.path={folder}", own).forward_backward(sequences_of(drawn[0]))
    job = tiny_job(tiny, tmp_path / "data.jsonl")
    with pytest.raises(RolloutError, match="supports_filters"):
        prepare(load_config("train", TrainConfig, [*job, own, "sampling.top_p=0.9"]))
    with pytest.raises(RolloutError, match=r"correct_filters is for sampling\.top_k"):
        prepare(load_config("train", TrainConfig, [*job, "algorithm.correct_filters=false"]))


@pytest.mark.parametrize(("top_p", "is_corrected"), [(1.0, True), (0.9, False)])
def test_a_stored_run_keeps_its_loss(top_p, is_corrected):
    file = Path(__file__).parents[1] / "reliability/stored/format-2/grpo/run_config.json"
    stored = json.loads(file.read_text())
    stored["sampling"]["top_p"] = top_p
    run = upgrade_run(stored, file)
    config = upgrade_config(load_config("train", TrainConfig, [f"sampling.top_p={top_p}"]), run)
    assert config.algorithm.correct_filters == run["algorithm"]["correct_filters"] == is_corrected
