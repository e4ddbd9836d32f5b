"""The trainer takes the fused layers where they apply and pass their check, and says which it took."""

import pytest
import torch

from rollout import RolloutError
from rollout.cli.bench import SHAPES
from rollout.models.registry import read_config
from rollout.ops.kernels import causal_gradient
from rollout.training import layer_choice
from rollout.training.fused import check
from tests.models import load_reference
from tests.training.conftest import groups_from, interpret_products


@pytest.fixture
def fusable(device, monkeypatch):
    """The settings under which the fused layers apply. On a CPU they are interpreted, on a shorter row."""
    if device == "cuda":
        return ["model.dtype=bfloat16"]
    if torch.cuda.is_available():
        pytest.skip("kernels are interpreted only where there is no GPU")
    interpret_products(monkeypatch)
    monkeypatch.setattr(layer_choice, "obstacles_to_shared_kernels", lambda *_: {})
    monkeypatch.setattr(check, "PROMPT_TOKENS", 3)
    monkeypatch.setattr(check, "SAMPLE_TOKENS", (3, 2))
    return []


@pytest.fixture
def wrong_kernel(monkeypatch):
    sound = causal_gradient.gradient
    monkeypatch.setattr(causal_gradient, "gradient", lambda *given, **rest: sound(*given, **rest).mul_(1.25))


@pytest.mark.thorough
def test_sound_kernels_are_used(build, fusable):
    assert build(*fusable).rank.notes() == [
        "The trainer runs on the fused layers, which agree with transformers' on this GPU."
    ]


@pytest.mark.thorough
def test_a_wrong_kernel_is_named_and_left_unused(build, tiny, fusable, wrong_kernel):
    trainer = build(*fusable)
    [note] = trainer.rank.notes()
    assert note.startswith("The trainer runs on transformers' layers, which are slower, as the fused layers")
    assert "the gradient of model." in note
    assert trainer.train(groups_from(load_reference(tiny())))["train/grad_norm"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_exact_mode_is_refused_with_a_wrong_kernel(build, fusable, wrong_kernel):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("exact mode needs a Hopper")
    with pytest.raises(RolloutError, match="exact=true cannot be kept, as the fused layers give wrong"):
        build(*fusable, "exact=true")


@pytest.mark.parametrize("device", ["cpu"])
def test_what_stands_in_the_way_is_named(build):
    [note] = build("lora.rank=2").rank.notes()
    assert note.endswith("as the fused ones do not cover a CPU or dtype=float32.")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", ["qwen3-1.7b", "qwen3-32b", "llama-3.1-8b", "smollm2-1.7b", "qwen2", "llama"]
)
def test_the_check_has_room_to_spare(tiny, shape, record_property):
    config = read_config(SHAPES.get(shape) or tiny(shape))
    results = check.fused_results(config, torch.bfloat16, torch.device("cuda", 0), exact=False)
    record_property("largest share of the limit", share := max(each.error / each.limit for each in results))
    assert share < 0.5
