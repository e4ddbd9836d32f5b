"""The engine on prompts with images, against transformers' whole model in float32."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rollout import Engine, Prompt, RolloutError, SamplingParams
from rollout.models.vision.tower import Tower
from rollout.ops.reference import ReferenceOps
from tests.models import drawn, leaked_pages, run_to_end, tokens_of
from tests.vision.families import (
    CHATS,
    END,
    FAMILIES,
    IMAGE,
    NAMED,
    START,
    TALL,
    VIDEO,
    WIDE,
    Reference,
    chat,
    picture,
)

PARAMS = SamplingParams(n=2, max_tokens=6, ignore_eos=True, seed=0)


@pytest.fixture
def start():
    return partial(Engine, device="cpu", max_batch_size=16, poison_on_wake=True)


@pytest.fixture
def encoded():
    with patch.object(Tower, "_encode", autospec=True, side_effect=Tower._encode) as calls:
        yield calls


@pytest.mark.parametrize("family", FAMILIES)
def test_no_image_one_and_several_cached_and_not(start, seeing, reference, family):
    engine = start(seeing(family))
    reference(family).assert_drew(CHATS, engine.generate(CHATS, PARAMS))
    before = engine.counters.cached_tokens
    reference(family).assert_drew(CHATS, engine.generate(CHATS, replace(PARAMS, seed=1)))
    assert engine.counters.cached_tokens > before or "3_5" in family  # whose states are kept more rarely
    assert leaked_pages(engine) == 0


@pytest.mark.parametrize("family", NAMED)
def test_prefill_chunks_that_cut_images(start, seeing, reference, family):
    """Qwen3-VL also adds an image's features after its first layers."""
    groups = start(seeing(family), prefill_chunk_tokens=11).generate(CHATS, PARAMS)
    reference(family).assert_drew(CHATS, groups)


@pytest.mark.parametrize("family", NAMED)
def test_no_features_outlive_a_poisoned_sleep_with_an_update(start, seeing, reference, family):
    engine, newer = start(seeing(family)), reference(family, 1)
    engine.generate(CHATS[1:2], PARAMS)
    engine.sleep(2)
    engine.wake_up()
    engine.update_weights(newer.model.named_parameters())
    newer.assert_drew(CHATS[1:4], engine.generate(CHATS[1:4], PARAMS))
    engine.update_weights(reference(family).model.named_parameters())
    reference(family).assert_drew(CHATS[3:4], engine.generate(CHATS[3:4], PARAMS))


def test_an_update_of_the_text_model_alone_keeps_the_tower_through_a_sleep(start, seeing, reference):
    engine, mixed = start(seeing()), Reference(seeing("qwen3_vl", 1))
    mixed.model.model.visual = reference().model.model.visual
    engine.sleep(2)
    engine.wake_up()
    engine.update_weights(
        (name, each) for name, each in mixed.model.named_parameters() if "visual" not in name
    )
    mixed.assert_drew(CHATS, engine.generate(CHATS, PARAMS))


def test_a_tower_without_real_values_is_refused(start, seeing, reference):
    weights = dict(reference().model.named_parameters())
    text = {name: each for name, each in weights.items() if "visual" not in name}
    engine = start(seeing(), load_format="dummy")
    engine.update_weights(text)
    reference().assert_drew(CHATS[:1], engine.generate(CHATS[:1], PARAMS))
    with pytest.raises(RolloutError, match=r"no real values for .* vision tower"):
        engine.generate(CHATS[1:2], PARAMS)
    engine.update_weights(weights)
    reference().assert_drew(CHATS, engine.generate(CHATS, PARAMS))

    other = reference("qwen3_vl", 1).model.named_parameters()
    engine.begin_update().write_all((name, each) for name, each in other if "merger" in name)
    engine.update_weights(text)
    with pytest.raises(RolloutError, match=r"no real values for .*merger"):
        engine.generate(CHATS[1:2], PARAMS)


@pytest.mark.parametrize("family", NAMED)
def test_equal_text_with_other_pixels_shares_nothing(start, seeing, family):
    nearly = WIDE.copy()
    nearly.putpixel((55, 23), (1, 2, 3))
    question = "A long question, which fills several pages of the cache. " * 3
    engine = start(seeing(family), page_size=16)
    first, second = (engine.generate([chat(each, question)], PARAMS)[0] for each in (WIDE, nearly))
    assert first.prompt_ids == second.prompt_ids
    assert engine.counters.cached_tokens <= first.prompt_ids.index(IMAGE)
    engine.generate([chat(WIDE.copy(), question)], PARAMS)
    assert engine.counters.cached_tokens >= 128


def test_a_groups_samples_share_their_image_and_no_other_groups(start, seeing, reference, encoded):
    """As trainers send them: a request for each sample, here with equal tokens and grids that differ."""
    upright = chat(picture(24, 56), "What is this?")
    chats = [CHATS[1], upright, CHATS[2]] * 4
    engine = start(seeing())
    groups = engine.generate(chats, replace(PARAMS, n=1))
    assert len({tuple(group.prompt_ids) for group in groups}) == 1
    assert len({tuple(group.samples[0].token_ids) for group in groups}) == 12
    reference().assert_drew(chats, groups)
    assert encoded.call_count == 3
    assert engine.counters.prefilled_tokens < 3 * len(groups[0].prompt_ids)


@pytest.mark.parametrize(
    "family", ["qwen3_vl", "gemma3", pytest.param("qwen3_5", marks=pytest.mark.thorough)]
)
def test_speculation_and_preemption_change_no_token(start, seeing, reference, family):
    params = SamplingParams(n=3, max_tokens=60, temperature=0.3, ignore_eos=True, seed=0)
    plain = start(seeing(family), speculation="off").generate(CHATS, params)
    engine = start(seeing(family), speculation=3, kv_cache_tokens=320, max_model_len=256, page_size=16)
    groups = engine.generate(CHATS, params)
    assert tokens_of(groups) == tokens_of(plain)
    assert engine.counters.accepted_tokens > 0
    assert engine.counters.preemptions > 0
    reference(family).assert_drew(CHATS, groups, temperature=0.3, tolerance=4e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="kernels are interpreted only without a GPU")
def test_the_rotary_kernel_turns_by_three_axes(start, seeing, reference, monkeypatch):
    from rollout.ops.kernels import rotary

    monkeypatch.setattr(ReferenceOps, "rotate_and_store", staticmethod(rotary.rotate_and_store))
    groups = start(seeing("qwen3_5"), prefill_chunk_tokens=16).generate(CHATS[:2], PARAMS)
    reference("qwen3_5").assert_drew(CHATS[:2], groups)


def test_samples_go_on_after_a_sleep(start, seeing, reference):
    engine = start(seeing("qwen3_5"))
    ids = [engine.submit(each, PARAMS) for each in CHATS]
    for _ in range(3):
        assert not engine.step()
    engine.sleep(1)
    engine.wake_up()
    ended = run_to_end(engine)
    reference("qwen3_5").assert_drew(CHATS, [ended[each] for each in ids])


@pytest.mark.parametrize("family", ["qwen3_5", "qwen2_5_vl", "gemma3", "idefics3"])
def test_an_adapter_of_the_text_model(start, seeing, family, tmp_path):
    adapted = Reference(seeing(family))
    targets = r".*(language|text)_model.*\.(q_proj|v_proj|down_proj)"
    adapted.model = get_peft_model(adapted.model, LoraConfig(target_modules=targets, init_lora_weights=False))
    adapted.model.save_pretrained(tmp_path)
    adapted.assert_drew(CHATS, start(seeing(family), adapter=tmp_path).generate(CHATS, PARAMS))


def test_an_adapter_of_the_tower_is_refused_for_images(start, seeing, tmp_path):
    config = LoraConfig(target_modules=["q_proj", "qkv"], init_lora_weights=False)
    get_peft_model(Reference(seeing()).model, config).save_pretrained(tmp_path)
    with pytest.raises(RolloutError, match="also changes the vision tower"):
        start(seeing(), adapter=tmp_path).generate(CHATS, PARAMS)


def test_the_general_path_splices_too(start, seeing, reference):
    groups = start(seeing("llava"), implementation="transformers").generate(CHATS, PARAMS)
    reference("llava").assert_drew(CHATS, groups)


@pytest.mark.parametrize("images", [None, False])
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_placeholder_is_never_drawn_even_for_text(start, seeing, images, temperature):
    eager = Reference(seeing())
    with torch.no_grad():
        likeliest = eager.logits(CHATS[0], [0])[0].argmax()
        head = eager.model.lm_head.weight
        head[IMAGE], head[VIDEO] = 2 * head[likeliest], 1.5 * head[likeliest]
        assert eager.logits(CHATS[0], [0])[0].softmax(0)[IMAGE] > 0.5
    engine = start(seeing(), images=images)
    engine.update_weights(eager.model.named_parameters())
    [group] = engine.generate(CHATS[:1], replace(PARAMS, n=8, temperature=temperature))
    assert not {IMAGE, VIDEO} & {token for sample in group.samples for token in sample.token_ids}
    eager.assert_drew(CHATS[:1], [group], temperature or 1)


@pytest.mark.parametrize("family", NAMED)
def test_every_form_of_a_prompt_gives_the_same(start, seeing, reference, family, tmp_path):
    engine, messages = start(seeing(family)), chat("See ", WIDE, TALL, "here.")
    text = reference(family).processor.apply_chat_template(messages, add_generation_prompt=True)
    WIDE.save(tmp_path / "wide.png")
    TALL.save(tmp_path / "tall.bmp")
    forms = [
        Prompt(text, [WIDE, TALL]),
        Prompt(text, [tmp_path / "wide.png", (tmp_path / "tall.bmp").read_bytes()]),
        Prompt(reference(family).prompt_ids(messages), [WIDE, TALL]),
        Prompt(engine.codec.tokenizer.encode(text, add_special_tokens=False), [WIDE, TALL]),
        Prompt(chat("See ", None, None, "here."), [WIDE, TALL]),
    ]
    expected = engine.generate([messages], PARAMS)
    for form in forms:
        engine.reset_prefix_cache()
        assert drawn(engine.generate([form], PARAMS)) == drawn(expected)


def test_placeholders_that_do_not_fit_their_images_are_refused(start, seeing, reference):
    engine, ids = start(seeing()), reference().prompt_ids(chat(WIDE, TALL, "?"))
    first = ids.index(IMAGE)
    for prompt, cause in [
        (ids, "33 image placeholders .* 0 images need 0"),
        (Prompt(ids, [WIDE]), "1 images need 21"),
        (Prompt(ids[first + 2 :], [WIDE, TALL]), "31 image placeholders"),
        (Prompt(ids, [TALL, WIDE]), "image 1 are not those of <56x24"),
        (Prompt([*ids[: first + 3], 0, *ids[first + 3 :]], [WIDE, TALL]), "leave padding out"),
        (Prompt("No marker.", [WIDE]), r"1 images, .* <\|image_pad\|>, 0 times"),
        (Prompt(chat("No place."), [WIDE]), "places for 0 images, and 1 are given"),
        (Prompt([START, IMAGE], [WIDE]), "cannot end with"),
        (chat(picture(900, 2), "?"), "processor refuses <900x2"),
    ]:
        with pytest.raises(RolloutError, match=cause):
            engine.generate([CHATS[0], prompt], PARAMS)
    assert not engine.has_requests
    assert engine.generate([Prompt([START, IMAGE, END], [WIDE])], PARAMS)[0].prompt_ids.count(IMAGE) == 21


def test_refusals_at_the_start(start, seeing, tiny):
    with pytest.raises(RolloutError, match=r"type 'qwen3' cannot be given images\. These can: qwen3_5, "):
        start(tiny(tokenizer=True)).generate(CHATS[1:2], PARAMS)
    with pytest.raises(RolloutError, match="type 'qwen3' cannot"):
        start(tiny(), images=True)
    with pytest.raises(RolloutError, match="images set to false"):
        start(seeing(), images=False).generate(CHATS[1:2], PARAMS)
    with pytest.raises(RolloutError, match="most_pixels"):
        start(seeing(), image_options={"most_pixels": 5})
    with pytest.raises(RolloutError, match="prefill_chunk_tokens of at least 9"):
        start(seeing("gemma3"), prefill_chunk_tokens=8).generate(CHATS[1:2], PARAMS)


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_5", {"min_pixels": 64, "max_pixels": 500}), ("idefics3", {"do_image_splitting": False})],
)
def test_image_options(start, seeing, reference, family, options):
    groups = start(seeing(family), image_options=options).generate(CHATS, PARAMS)
    assert len(groups[3].prompt_ids) < len(reference(family).prompt_ids(CHATS[3]))
    Reference(seeing(family), **options).assert_drew(CHATS, groups)
