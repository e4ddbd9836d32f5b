"""The trainer on sequences with images, against autograd on transformers' whole model."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import ray
import torch
from peft import PeftModel

from rollout import Engine, Policy, RolloutError, SamplingParams, TokenSequence
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.images.stored import StoredImage
from rollout.models.registry import read_config
from rollout.models.vision.names import tower_name
from rollout.models.vision.tower import Tower
from rollout.training.vision import load_tower
from tests.models import random_prompts
from tests.policy.plain import EPS, SETTINGS
from tests.vision.families import CHATS, FAMILIES, IMAGE, NAMED, WIDE, Reference, images_of

PLAIN_STEP = [f"{key}={value}".replace(" ", "") for key, value in SETTINGS.items()]
ONE_PASS = "trainer.micro_batch_tokens=2000"
PAIRS = [(chat, reply) for seed, chat in enumerate(CHATS) for reply in random_prompts([1, 7], seed)]
PARAMS = SamplingParams(n=2, max_tokens=5, ignore_eos=True)


@pytest.fixture
def device():
    return "cpu"


def sequences_of(reference):
    prompts = [reference.prompt_ids(chat) for chat, _ in PAIRS]
    return [
        TokenSequence(prompt + reply, [False] * len(prompt) + [True] * len(reply), images=images_of(chat))
        for prompt, (chat, reply) in zip(prompts, PAIRS, strict=True)
    ]


def assert_plain_step(policy, source, folder, trains_tower=False):
    """Also that transformers loads what is saved, which is returned."""
    before = Reference(source)
    logprobs = [before.logprobs(*pair) for pair in PAIRS]
    (-torch.cat(logprobs).mean()).backward()
    found = policy.forward_backward(sequences_of(before), "cross_entropy")
    torch.testing.assert_close(found, [each.detach() for each in logprobs], atol=1e-4, rtol=0)
    policy.optim_step(learning_rate=EPS)
    policy.save(folder, weights_only=True)
    after, steps, gradients = Reference(folder), {}, {}
    for name, weight in before.model.named_parameters():
        steps[name] = weight.detach() - after.model.get_parameter(name)
        is_frozen = weight.grad is None or (tower_name(name) and not trains_tower)
        gradients[name] = torch.zeros_like(weight) if is_frozen else weight.grad
    torch.testing.assert_close(steps, gradients, atol=2e-5, rtol=1e-4)
    assert any(step.any() for name, step in steps.items() if tower_name(name)) == trains_tower
    return after


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("trains_tower", [False, True])
def test_gradients(build, seeing, tmp_path, family, trains_tower):
    settings = [f"model.path={seeing(family)}", f"trainer.freeze_vision_tower={not trains_tower}"]
    policy = build(*PLAIN_STEP, *settings, "trainer.micro_batch_tokens=200")
    assert_plain_step(policy, seeing(family), tmp_path, trains_tower)


@pytest.mark.parametrize(("family", "trains_tower"), [("qwen3_vl", True), ("idefics3", False)])
def test_gradients_of_the_fused_layers(build, seeing, tmp_path, fused_dtype, family, trains_tower):
    settings = [f"model.path={seeing(family)}", f"trainer.freeze_vision_tower={not trains_tower}"]
    policy = build(*PLAIN_STEP, *settings, ONE_PASS)
    assert policy.trainer.network.is_fused
    assert_plain_step(policy, seeing(family), tmp_path, trains_tower)


def test_each_distinct_image_is_encoded_once_a_pass(build, seeing, reference):
    policy = build(f"model.path={seeing()}", ONE_PASS)
    with patch.object(Tower, "_encode", autospec=True, side_effect=Tower._encode) as encoded:
        policy.forward_backward(sequences_of(reference()), "cross_entropy")
    assert encoded.call_count == 4


@pytest.mark.parametrize("family", NAMED)
def test_an_adapter_leaves_the_tower_alone_and_loads_in_peft(build, seeing, reference, tmp_path, family):
    policy, sequences = build(f"model.path={seeing(family)}", "lora.rank=4"), sequences_of(reference(family))
    before = torch.cat(policy.forward_backward(sequences, "cross_entropy"))
    policy.optim_step(0.02)
    policy.save(tmp_path, weights_only=True)
    adapted = Reference(seeing(family))
    adapted.model = PeftModel.from_pretrained(adapted.model, tmp_path)
    after = torch.cat(policy.logprobs(sequences))
    assert (after - before).abs().max() > 0.1
    expected = torch.cat([adapted.logprobs(*pair) for pair in PAIRS]).detach()
    torch.testing.assert_close(after, expected, atol=1e-4, rtol=0)
    adapted.assert_drew(CHATS, Engine(tmp_path, device="cpu").generate(CHATS, PARAMS))


def test_a_trained_tower_and_its_optimizer_are_resumed(build, seeing, reference, tmp_path):
    def step(policy):
        policy.forward_backward(sequences, "cross_entropy")
        policy.optim_step()
        return torch.cat(policy.logprobs(sequences))

    settings = [f"model.path={seeing('gemma3')}", "trainer.freeze_vision_tower=false"]
    first, second, sequences = build(*settings), build(*settings), sequences_of(reference("gemma3"))
    step(first)
    first.save(tmp_path)
    second.load(tmp_path)
    torch.testing.assert_close(step(second), step(first), atol=0, rtol=0)


def test_the_reference_sees_the_images_with_its_own_tower(build, seeing, reference):
    other = seeing("qwen3_vl", 1)
    policy = build(f"model.path={seeing()}", "algorithm.kl_coef=0.1", f"reference.path={other}")
    found = policy.logprobs(sequences_of(reference()), "reference")
    expected = [reference("qwen3_vl", 1).logprobs(*pair).detach() for pair in PAIRS]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_sequences_that_do_not_fit_their_images_are_refused(build, seeing, reference, tiny):
    policy, good = build(f"model.path={seeing()}"), sequences_of(reference())[2]
    for bad, cause in [
        (replace(good, images=[]), "Sequence 1: The prompt has 21 image placeholders"),
        (replace(good, images=[WIDE, WIDE]), "2 images need 42"),
        (replace(good, loss_mask=good.token_ids == IMAGE), "placeholder cannot be a target"),
    ]:
        with pytest.raises(RolloutError, match=cause):
            policy.forward_backward([good, bad], "cross_entropy")
    with pytest.raises(RolloutError, match="type 'qwen3' cannot be given images"):
        build(f"model.path={tiny()}").logprobs([good])


@pytest.mark.thorough
@pytest.mark.parametrize(("tensor_parallel", "trains_tower"), [(1, True), (2, False)])
def test_a_step_on_two_workers_reaches_their_engines(
    one_ray, seeing, reference, tmp_path, tensor_parallel, trains_tower
):
    settings = SETTINGS | {"device": "cpu", "workers": 2, "tensor_parallel": tensor_parallel}
    settings |= {"engine.poison_on_wake": True, "trainer.freeze_vision_tower": not trains_tower}
    with Policy(seeing(), settings) as policy:
        reference().assert_drew(CHATS, policy.generate(CHATS, PARAMS))
        after = assert_plain_step(policy, seeing(), tmp_path, trains_tower)
        after.assert_drew(CHATS, policy.generate(CHATS, PARAMS), tolerance=4e-4)

        ray.kill(policy.engines().replicas.handles[-1])
        groups = policy.generate(CHATS, PARAMS)
        assert policy.colocation.restarts == 1
        after.assert_drew(CHATS, groups, tolerance=4e-4)
        drawn = [TokenSequence.from_sample(each.prompt_ids, each.samples[0]) for each in groups]
        expected = [torch.tensor(each.logprobs) for each in drawn]
        torch.testing.assert_close(policy.logprobs(drawn), expected, atol=4e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tower_of_fp32_masters_has_the_engines_bits(seeing, family):
    """Some releases' Idefics3 finds a patch's position in the dtype of its weights."""
    config = load_config("train", TrainConfig, [f"model.path={seeing(family)}"])
    frozen, trained = (
        load_tower(config, read_config(seeing(family)), torch.bfloat16, torch.device("cpu"), is_trained)
        for is_trained in (False, True)
    )
    pixels = frozen.processor.pixels(StoredImage.of(WIDE))
    features = trained._encode(pixels)
    assert torch.equal(features, frozen._encode(pixels))
    features.float().square().sum().backward()
    assert {each.grad.dtype for each in trained.module.parameters() if each.grad is not None} == {
        torch.float32
    }
