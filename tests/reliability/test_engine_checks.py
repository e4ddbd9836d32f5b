"""The checks inside one engine: the audit, the kernel check, and those after a wake."""

import json
import shutil
from functools import partial

import pytest
import torch

from rollout import Engine, RolloutError, SamplingParams
from rollout.engine import plan
from rollout.memory.checksums import Checksums, checksums_of
from rollout.ops.reference import ReferenceAttention, ReferenceOps
from rollout.ops.reference_drafts import ReferenceDrafter
from rollout.ops.selection import Backend
from tests.models import drawn, load_reference, random_prompts, run_to_end

PROMPTS = random_prompts([5, 40, 100])
PARAMS = SamplingParams(n=4, max_tokens=8, ignore_eos=True, seed=0)


@pytest.fixture
def engine(tiny, device):
    with Engine(tiny(), device=device, max_batch_size=16) as engine:
        engine.generate(PROMPTS, PARAMS)
        yield engine


def test_every_tensor_has_a_wake_policy(engine):
    assert engine.audit() == []
    engine.sleep(1)
    engine.wake_up()
    engine.generate(PROMPTS, PARAMS)
    assert engine.audit() == []


@pytest.mark.parametrize(
    "hide", [lambda t: t, lambda t: {"key": [t]}, lambda t: lambda: t, lambda t: partial(print, t)]
)
def test_the_audit_finds_a_tensor_wherever_it_is_held(engine, hide):
    engine._runner._model.blocks[0].scales = hide(torch.ones(3, 5, device=engine.device))
    [finding] = engine.audit()
    assert ".scales" in finding
    assert "[3, 5]" in finding


@pytest.mark.gpu
def test_the_audit_sees_into_flashinfer_and_the_graph_pool(tiny, flashinfer_for_few_rows):
    with Engine(tiny(head_dim=128), max_batch_size=4) as engine:
        engine._runner._cache._attentions[0]._decode[4]._qo_indptr_buf = torch.arange(5, device="cuda")
        constant = next(each for each in engine._memory.buffers if each.name == "graph pool").region.bytes[:7]
        in_wrapper, in_pool = engine.audit()
        assert "_qo_indptr_buf" in in_wrapper
        assert f"[{len(constant)}] that lives on in the graph pool" in in_pool


def test_a_buffer_that_is_not_rebuilt_stops_the_wake(engine):
    before = drawn(engine.generate([[1, 2]], PARAMS))
    rebuilt = [buffer for buffer in engine._memory.buffers if buffer.rebuild]
    assert len(rebuilt) == (2 if engine.device.type == "cuda" else 1)
    for buffer in rebuilt:
        rebuild, buffer.rebuild = buffer.rebuild, None
        engine.sleep(1)
        with pytest.raises(RolloutError, match=f"did not restore the {buffer.name}"):
            engine.wake_up()
        assert engine.is_sleeping
        buffer.rebuild = rebuild
        engine.wake_up()
    assert drawn(engine.generate([[1, 2]], PARAMS)) == before


def test_one_flipped_bit_in_the_backup_stops_the_wake(engine):
    engine.sleep(1)
    engine._memory.buffers[0].backup.bytes[12_345] ^= 1
    with pytest.raises(RolloutError, match="did not restore the weights"):
        engine.wake_up()


@pytest.mark.parametrize("event", ["sleep", "weight update"])
def test_a_prefix_cache_that_is_not_dropped_is_caught(engine, tiny, event):
    engine._scheduler.restart = lambda: None
    with pytest.raises(RolloutError, match=f"prefix cache outlived a {event}"):
        if event == "sleep":
            engine.sleep(1)
            engine.wake_up()
        engine.update_weights(load_reference(tiny(seed=1)).named_parameters())
    with pytest.raises(RolloutError, match="cannot generate"):
        engine.generate(PROMPTS, PARAMS)


def test_checksums_agree_across_devices_and_dtypes(engine, tiny):
    expected = Checksums(engine.dtype)
    for name, tensor in load_reference(tiny()).state_dict().items():
        expected.add(name, tensor)
    assert engine.weight_checksums() == expected.result()


@pytest.mark.parametrize("shape", [(8, 8), (7, 7)])
def test_a_checksum_notices_small_and_symmetric_changes(shape):
    original = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    one_bit = original.clone()
    one_bit.view(torch.int16)[3, 3] ^= 1
    variants = [original, one_bit, original.T, original.flip(0), -original]
    assert len(set(checksums_of(dict(enumerate(variants))).values())) == len(variants)


def test_sound_kernels_pass_with_room_to_spare(engine):
    results = engine.kernel_results()
    assert len(results) == (13 if engine.device.type == "cuda" else 11)
    assert [each for each in results if not each.error <= each.limit / 2] == []


def one_element_off(run):
    def wrong(*arguments):
        output = run(*arguments).contiguous()
        output.view(-1)[7] += output.abs().max() / 10
        return output

    return wrong


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("rms_norm", "norm"),
        ("linear", "products of 3 rows"),
        ("rotate_and_store", "rotation"),
        ("sample", "sampling"),
        ("_plan_run", "prefill attention.*decode attention"),
    ],
)
def test_a_wrong_kernel_stops_the_start(tiny, monkeypatch, method, name):
    def faulty_backend(_, shapes, memory, *__):
        ops, attention = ReferenceOps(), ReferenceAttention(shapes[0], memory.device)
        sound = getattr(attention if method == "_plan_run" else ops, method)
        if method == "_plan_run":
            attention._plan_run = lambda *arguments: one_element_off(sound(*arguments))
        elif method == "sample":
            ops.sample = lambda logits, *rest: sound(logits * 1.01, *rest)
        else:
            setattr(ops, method, one_element_off(sound))
        return Backend(ops, [attention], ReferenceDrafter())

    monkeypatch.setattr(plan, "choose_backend", lambda *_: "faulty")
    monkeypatch.setattr(plan, "create_backend", faulty_backend)
    with pytest.raises(RolloutError, match=f"wrong results: {name}"):
        Engine(tiny(), device="cpu", dtype="bfloat16")


ABSURD = {
    "n must be an integer from 1 to 65536": ([1], {"n": 10**9}),
    "max_tokens must be an integer from 1 to": ([1], {"max_tokens": 10**9}),
    "temperature": ([1], {"temperature": float("nan")}),
    "at most 256": ([1], {"stop_token_ids": range(10**9)}),
    "1 to 1024 characters": ([1], {"stop": "x" * 10**6}),
    "from 0 to 319": ([1, 320], {}),
    "empty": ("", {}),
    "far past the context length": ("word " * 10**7, {}),
}


def test_absurd_requests_disturb_no_other(tiny):
    engine = Engine(tiny(tokenizer=True), device="cpu")
    expected = drawn(engine.generate(PROMPTS[:1], PARAMS))
    request = engine.submit(PROMPTS[0], PARAMS)
    for message, (prompt, options) in ABSURD.items():
        with pytest.raises(RolloutError, match=message):
            engine.submit(prompt, SamplingParams(**options))
        assert engine.step() == {}
    assert drawn([run_to_end(engine)[request]]) == expected


def test_a_chat_template_cannot_reach_python(tiny, tmp_path):
    folder = shutil.copytree(tiny(tokenizer=True), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        f"{{{{ cycler.__init__.__globals__.os.mkdir({json.dumps(str(tmp_path / 'ran'))}) }}}}"
    )
    with pytest.raises(RolloutError, match="chat template refused"):
        Engine(folder, device="cpu").generate([[{"role": "user", "content": "hi"}]])
    assert not (tmp_path / "ran").exists()
