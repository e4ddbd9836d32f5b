"""Real SmolVLM-256M-Instruct, on a CPU in float32."""

import sys
from pathlib import Path

import pytest
import torch

from rollout import Engine, SamplingParams, TokenSequence
from rollout.weights.files import find_model
from tests.jobs import run, train
from tests.vision.families import SMOLVLM, TALL, WIDE, Reference, chat, images_of, picture

pytestmark = pytest.mark.thorough
# The model's own tiles take 2 s each on one core.
SMALL_TILES = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
PARAMS = SamplingParams(n=2, max_tokens=4, seed=0)


@pytest.mark.parametrize("options", [SMALL_TILES, pytest.param({}, marks=pytest.mark.slow)])
def test_generation(options):
    chats = [chat("Hello."), chat(WIDE, "What is it?"), chat(TALL, picture(40, 40), "And these?")]
    reference = Reference(SMOLVLM, **options)
    with Engine(
        SMOLVLM,
        device="cpu",
        image_options=options,
        max_model_len=4096,
        prefill_chunk_tokens=30,
        poison_on_wake=True,
    ) as engine:
        reference.assert_drew(chats, engine.generate(chats, PARAMS))
        reference.assert_drew(chats[1:2], engine.generate(chats[1:2], PARAMS))
        assert engine.counters.cached_tokens > 0

        with torch.no_grad():
            reference.model.model.connector.modality_projection.proj.weight.mul_(0.5)
        engine.sleep(2)
        engine.wake_up()
        engine.update_weights(reference.model.named_parameters())
        reference.assert_drew(chats[1:2], engine.generate(chats[1:2], PARAMS))


@pytest.mark.parametrize("device", ["cpu"])
def test_gradients(build):
    reference, messages = Reference(SMOLVLM, **SMALL_TILES), chat(WIDE, "What is it?")
    prompt, reply = reference.prompt_ids(messages), reference.processor.tokenizer.encode(" A quilt.")
    (-reference.logprobs(messages, reply).mean()).backward()
    options = "{size: {longest_edge: 256}, max_image_size: {longest_edge: 128}, image_seq_len: 4}"
    folder = find_model(SMOLVLM, weights=True)
    policy = build(
        f"model.path={folder}", f"model.image_options={options}", "trainer.freeze_vision_tower=false"
    )
    mask = [False] * len(prompt) + [True] * len(reply)
    policy.forward_backward(
        [TokenSequence(prompt + reply, mask, images=images_of(messages))], "cross_entropy"
    )
    norm = torch.nn.utils.get_total_norm([each.grad for each in reference.model.parameters()])
    assert policy.optim_step(0)["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
def test_it_learns_to_count_only_from_the_rows_own_images(tmp_path, shuffled):
    script = Path(__file__).parents[2] / "examples/draw_shapes.py"
    run([sys.executable, script, tmp_path, *["--shuffled"] * shuffled])
    files = [f"data.{split}={tmp_path}/{split}.jsonl" for split in ("train", "val")]
    first, *_, last = train(tmp_path / "run", "recipe=smolvlm_shapes", *files, timeout=3600)
    gain = last["val/reward/mean"] - first["val/reward/mean"]
    assert gain <= 0 if shuffled else gain > 0.2
