"""LoRA on real Ray actors, and on real SmolLM2."""

import json
from dataclasses import replace

import pytest
import ray
import torch
from peft import PeftModel

from rollout import Engine, Policy, SamplingParams, TokenSequence
from rollout.bench.workloads import RECORDED_FILE
from rollout.training.rank import TrainingRank
from rollout.weights.files import find_model
from tests.models import load_reference, logprob_errors, random_prompts, reference_logprobs

PROMPTS, PARAMS = random_prompts([3, 11, 20]), SamplingParams(n=2, max_tokens=6)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("device", "workers", "tensor_parallel"),
    [("cpu", 2, 1), ("cpu", 2, 2), pytest.param("cuda", 1, 1, marks=pytest.mark.gpu)],
)
def test_a_step_is_pefts_and_a_lost_engine_is_replaced(
    one_ray, tiny, tmp_path, device, workers, tensor_parallel
):
    settings = {"device": device, "workers": workers, "tensor_parallel": tensor_parallel, "lora.rank": 4}
    settings |= {"engine.poison_on_wake": True, "engine.max_model_len": 64, "engine.kv_cache_tokens": 1024}
    base, tolerance = tiny(), 1e-4 if device == "cpu" else 0.1
    with Policy(base, settings) as policy:
        groups = policy.generate(PROMPTS, PARAMS)
        pairs = [(group.prompt_ids, sample) for group in groups for sample in group.samples]
        policy.save(tmp_path / "before")
        policy.forward_backward([TokenSequence.from_sample(*pair) for pair in pairs], "cross_entropy")
        norm = policy.optim_step(0.02)["train/grad_norm"]
        policy.save(tmp_path / "after")

        engines = policy.engines()
        ray.kill(engines.replicas.handles[-1])
        groups = policy.generate(PROMPTS, PARAMS)
        assert policy.colocation.restarts == 1
        says_why = any(
            "each hold the base model, as tensor_parallel" in each for each in policy.colocation.notes
        )
        assert (
            says_why == (tensor_parallel > 1) == any("each hold" in each for each in policy.colocation.notes)
        )

    model = PeftModel.from_pretrained(load_reference(base), tmp_path / "before", is_trainable=True)
    for prompt, sample in pairs:
        logits = model(torch.tensor([prompt + sample.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(sample.token_ids), reduction="sum")
        (loss / sum(len(sample.token_ids) for _, sample in pairs)).backward()
    gradients = [each.grad for each in model.parameters() if each.requires_grad]
    assert norm == pytest.approx(torch.nn.utils.get_total_norm(gradients).item(), rel=tolerance)
    trained = PeftModel.from_pretrained(load_reference(base), tmp_path / "after")
    assert logprob_errors(trained, groups).mean() < tolerance
    assert logprob_errors(load_reference(base), groups).mean() > 0.3


@pytest.mark.gpu
def test_each_side_holds_a_base_where_the_driver_refuses_to_share_it(one_ray, tiny, tmp_path, monkeypatch):
    def unknown_to_the_driver(rank, shared_base=TrainingRank.shared_base):
        handle = shared_base(rank)
        return replace(handle, cuda_ipc=bytes(len(handle.cuda_ipc)))

    monkeypatch.setattr(TrainingRank, "shared_base", unknown_to_the_driver)
    settings = {"lora.rank": 4, "engine.poison_on_wake": True, "engine.kv_cache_tokens": 1024}
    with Policy(tiny(), settings | {"engine.max_model_len": 64}) as policy:
        groups = policy.generate(PROMPTS, PARAMS)
        pairs = [(group.prompt_ids, sample) for group in groups for sample in group.samples]
        policy.forward_backward([TokenSequence.from_sample(*pair) for pair in pairs], "cross_entropy")
        policy.optim_step(0.02)
        policy.save(tmp_path / "after")
        groups = policy.generate(PROMPTS, PARAMS)
        assert any("the CUDA driver refuses IPC" in each for each in policy.colocation.notes)
    trained = PeftModel.from_pretrained(load_reference(tiny()), tmp_path / "after")
    assert logprob_errors(trained, groups).mean() < 0.1
    assert logprob_errors(load_reference(tiny()), groups).mean() > 0.3


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_the_effect_of_a_five_step_adapter_shows_in_bfloat16(
    build, smollm2, tmp_path, device, record_property
):
    """As the slope of the change in each log-prob on the change that peft computes in fp32."""
    folder = find_model(smollm2, weights=True)
    rows = list(map(json.loads, RECORDED_FILE.read_text().splitlines()))
    pairs = [(row["prompt_ids"], row["samples"][0][:200]) for row in rows[:10]]
    pairs += [(row["prompt_ids"], sample[:200]) for row in rows[10:] for sample in row["samples"]]
    sequences = [
        TokenSequence(prompt + reply, [False] * len(prompt) + [True] * len(reply)) for prompt, reply in pairs
    ]
    settings = [f"model.path={folder}", "lora.rank=16", "trainer.micro_batch_tokens=16384"]
    trainer = build(*settings, "model.dtype=auto")
    for step in range(5):
        trainer.forward_backward(sequences[2 * step : 2 * step + 2], "cross_entropy")
        trainer.optim_step(1e-5)
    trainer.save(tmp_path)
    pairs, sequences = pairs[10:], sequences[10:]

    def by_peft(model):
        return torch.cat([reference_logprobs(model, *pair) for pair in pairs])

    def by_engine(engine):
        engine.update_weights(factors)
        params = SamplingParams(max_tokens=1, prompt_logprobs=True)
        groups = engine.generate([prompt + reply for prompt, reply in pairs], params)
        parts = zip(groups, pairs, strict=True)
        return torch.tensor(
            [each for group, (_, reply) in parts for each in group.prompt_logprobs[-len(reply) :]]
        )

    without = by_peft(load_reference(folder, device=device))
    effect = by_peft(PeftModel.from_pretrained(load_reference(folder, device=device), tmp_path)) - without
    factors = {name: each.detach() for name, each in trainer.named_weights()}
    trained = {name: each.clone() for name, each in factors.items() if "lora_B" in name}

    def share_in(scores):
        """Rounding moves a log-prob far more than the adapter does, but anew at each scale."""
        shares = []
        for scale in torch.linspace(0.85, 1.15, 12).tolist():
            sides = []
            for sign in (1, -1):
                for name, values in trained.items():
                    factors[name].copy_(values * sign * scale)
                sides.append(scores())
            shares.append(torch.sub(*sides) @ effect / (2 * scale * effect @ effect))
        return torch.stack(shares)

    options = {"device": device, "dtype": "bfloat16", "max_model_len": 1024, "kv_cache_tokens": 65_536}
    with Engine(folder, adapter=tmp_path, max_batch_size=32, **options) as engine:
        shares = {"engine": share_in(lambda: by_engine(engine))}
    shares["trainer"] = share_in(lambda: torch.cat(trainer.logprobs(sequences)))
    for name, found in shares.items():
        record_property(name, f"{found.mean():.3f} +- {found.std() / len(found) ** 0.5:.3f}")
    assert all(0.95 <= found.mean() <= 1.05 for found in shares.values())
