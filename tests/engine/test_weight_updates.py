import pytest
import torch

from rollout import Engine, RolloutError, SamplingParams
from rollout.weights.transport import WeightSender, drain
from tests.models import drawn, load_reference, random_prompts, reference_logprobs, run_to_end

PROMPTS = random_prompts([5, 40])
PARAMS = SamplingParams(n=2, max_tokens=12, ignore_eos=True, seed=0)
NORM = "model.norm.weight"


@pytest.fixture
def engine(tiny):
    return Engine(tiny(), device="cpu", max_batch_size=8)


@pytest.fixture
def new_weights(tiny):
    return load_reference(tiny(seed=1)).state_dict()


@pytest.fixture(scope="module")
def fresh_output(tiny):
    return drawn(Engine(tiny(seed=1), device="cpu").generate(PROMPTS, PARAMS))


def test_an_updated_engine_equals_a_fresh_one(tiny, device, new_weights):
    with Engine(tiny(seed=1), device=device, max_batch_size=8) as fresh:
        expected = drawn(fresh.generate(PROMPTS, PARAMS))
    with Engine(tiny(), device=device, max_batch_size=8) as engine:
        assert drawn(engine.generate(PROMPTS, PARAMS)) != expected  # and the prefix cache is now warm
        assert engine.weight_version == 0
        assert engine.update_weights(reversed(new_weights.items())) == 1
        assert drawn(engine.generate(PROMPTS, PARAMS)) == expected


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module._orig_mod.{name}",
        lambda name: "_fsdp_wrapped_module." + name.replace(".mlp", "._checkpoint_wrapped_module.mlp"),
        lambda name: "base_model.model." + name.replace("q_proj.", "q_proj.base_layer."),
    ],
)
def test_wrapped_names_load(engine, new_weights, fresh_output, rename):
    engine.update_weights((rename(name), tensor) for name, tensor in new_weights.items())
    assert drawn(engine.generate(PROMPTS, PARAMS)) == fresh_output


@pytest.mark.parametrize("left_out", ["lm_head.weight", "model.embed_tokens.weight"])
def test_either_name_of_a_tied_tensor_is_enough(engine, new_weights, fresh_output, left_out):
    del new_weights[left_out]
    engine.update_weights(new_weights)
    assert drawn(engine.generate(PROMPTS, PARAMS)) == fresh_output


FAULTS = {
    f"lack {NORM}": lambda weights: [pair for pair in weights.items() if pair[0] != NORM],
    "unknown tensor, extra": lambda weights: [*weights.items(), ("extra", torch.ones(1))],
    "adapter=, or merge the adapter": lambda weights: [
        *weights.items(),
        ("q_proj.lora_A.weight", torch.ones(1)),
    ],
    rf"{NORM} has shape \(1,\)": lambda weights: list((weights | {NORM: torch.ones(1)}).items()),
    "torch.int8": lambda weights: list((weights | {NORM: torch.ones(64, dtype=torch.int8)}).items()),
    "pairs": lambda weights: [*weights.items(), weights[NORM]],
    "ties them": lambda weights: list((weights | {"lm_head.weight": weights["lm_head.weight"] + 1}).items()),
    "no valid data": lambda weights: list((weights | {NORM: weights[NORM].to("meta")}).items()),
}
STREAM_FAULTS = FAULTS | {"twice": lambda weights: [*weights.items(), (NORM, weights[NORM])]}


@pytest.mark.parametrize("message", STREAM_FAULTS)
def test_a_failed_stream_blocks_generation_until_a_whole_one(engine, new_weights, fresh_output, message):
    with pytest.raises(RolloutError, match=message):
        engine.update_weights(iter(STREAM_FAULTS[message](new_weights)))
    assert engine.weight_version == 0
    engine.sleep(1)
    engine.wake_up()
    with pytest.raises(RolloutError, match="incomplete"):
        engine.generate(PROMPTS, PARAMS)
    assert engine.update_weights(new_weights) == 1
    assert drawn(engine.generate(PROMPTS, PARAMS)) == fresh_output


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_list_leaves_the_weights_as_they_were(engine, new_weights, message):
    before = drawn(engine.generate(PROMPTS, PARAMS))
    engine.reset_prefix_cache()
    with pytest.raises(RolloutError, match=message):
        engine.update_weights(FAULTS[message](new_weights))
    assert drawn(engine.generate(PROMPTS, PARAMS)) == before


def test_a_sleep_cancels_an_open_update(engine, new_weights):
    update = engine.begin_update()
    update.write_all(iter(new_weights.items()))
    engine.sleep(1)
    engine.wake_up()
    with pytest.raises(RolloutError, match="cancelled"):
        update.commit()


def test_each_token_carries_the_version_that_drew_it(engine, tiny, new_weights):
    request = engine.submit(PROMPTS[1], PARAMS)
    for _ in range(6):
        engine.step()
    engine.update_weights(new_weights)
    models = load_reference(tiny()), load_reference(tiny(seed=1))
    for sample in run_to_end(engine)[request].samples:
        assert sample.weight_versions == [0] * 5 + [1] * 7
        old, new = (reference_logprobs(model, PROMPTS[1], sample.token_ids) for model in models)
        assert sample.logprobs == pytest.approx([*old[:5].tolist(), *new[5:].tolist()], abs=1e-3)


@pytest.mark.parametrize("bucket_bytes", [1000, 65_536, 2**24])
def test_transport_is_exact_for_any_bucket_size(engine, new_weights, fresh_output, bucket_bytes):
    sender = WeightSender(bucket_bytes, engine.device)
    buckets = sender.handle.open(engine.device)
    update = engine.begin_update()
    behind = []
    for pieces in sender.fill(new_weights.items(), torch.float32):  # as far ahead as the sender may be
        drain(buckets, behind, update)
        behind = pieces
    drain(buckets, behind, update)
    update.commit()
    assert drawn(engine.generate(PROMPTS, PARAMS)) == fresh_output
