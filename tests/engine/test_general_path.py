"""transformers' own modules on the engine's attention, memory, sampler and graphs."""

import json
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

from benchmarks import model_survey
from rollout import Engine, RolloutError, SamplingParams
from rollout.models.general import analysis
from rollout.models.general.check import require_same_as_plain
from rollout.models.registry import build_model, read_config
from rollout.models.sharding import TensorRanks
from rollout.ops.reference import ReferenceOps
from tests.engine.test_parity import EDGE_LENGTHS, transformers_greedy
from tests.models import assert_as_accurate_as_transformers, logprob_errors, random_prompts, tokens_of

# Each takes another way through the modules.
FAMILIES = {
    "phi3": {"hidden_size": 384, "head_dim": 96, "sliding_window": 24},  # fused, with padded heads
    "olmo3": {},  # norms over all heads, and sliding layers beside full ones
    "smollm3": {"no_rope_layers": [1, 0, 1, 0]},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "gpt2": {},  # learned positions, and no torch.nn.Linear
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "qwen3": {"head_dim": 64},  # fused with its heads' norms
    "mixtral": {"num_experts_per_tok": 8},  # all of them, so that rounding cannot choose another
    "deepseek_v3": {"num_experts_per_tok": 8, "topk_group": 2},  # smaller values than keys, and a buffer
}
PARAMS = SamplingParams(n=2, max_tokens=8, ignore_eos=True, seed=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(model_type, seed=0, **changes):
        folder = tmp_path_factory.mktemp(model_type)
        model = model_survey.tiny_model(model_type, seed, **FAMILIES.get(model_type, {}) | changes)
        model.bfloat16().save_pretrained(folder)  # so that every dtype loads the same values
        return folder

    return save


@pytest.fixture(autouse=True)
def forget_anatomies():
    """Tests change the modules' code, which no config shows."""
    analysis._remembered.clear()


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def start(folder, device="cpu", **options):
    settings = {"prefill_chunk_tokens": 48, "max_batch_size": 32, "poison_on_wake": True}
    return Engine(folder, device=device, implementation="transformers", **settings | options)


def analysis_of(folder):
    return build_model(read_config(folder), implementation="transformers").analysis


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.thorough
def test_groups_match_through_the_cache_both_sleeps_and_an_update(saved, family):
    engine, prompts = start(saved(family), speculation=3), random_prompts([1, 17, 49])
    reference = plain(saved(family))
    assert logprob_errors(reference, engine.generate(prompts, PARAMS)).max() < 1e-3
    assert logprob_errors(reference, engine.generate(prompts, PARAMS)).max() < 1e-3
    assert engine.counters.cached_tokens > 0
    engine.sleep(level=1)
    engine.wake_up()
    assert logprob_errors(reference, engine.generate(prompts, PARAMS)).max() < 1e-3

    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.mul_(0.9)
    engine.sleep(level=2)
    engine.wake_up()
    engine.update_weights(reference.named_parameters())
    assert logprob_errors(reference, engine.generate(prompts, PARAMS)).max() < 1e-3
    assert engine.audit() == []


@pytest.mark.thorough
def test_drafts_are_verified_and_change_no_token(saved):
    params, prompts = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True), [[5, 6, 7] * 6]
    drafting = start(saved("granite"), speculation=3)
    assert tokens_of(drafting.generate(prompts, params)) == tokens_of(
        start(saved("granite")).generate(prompts, params)
    )
    assert drafting.counters.accepted_tokens > 0


@pytest.mark.thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_as_accurate_as_transformers_after_a_sleep(saved, device, family):
    folder = saved(family, attn_logit_softcapping=None) if family == "gemma2" else saved(family)  # as in sdpa
    with start(folder, device, dtype="bfloat16") as engine:
        assert engine._runner.uses_graphs == (device == "cuda")
        engine.sleep(level=2)
        engine.wake_up()
        engine.update_weights(plain(folder).named_parameters())
        groups = engine.generate(random_prompts(EDGE_LENGTHS), PARAMS)
        assert engine.audit() == []
    assert_as_accurate_as_transformers(folder, groups, torch.bfloat16, device)


@pytest.mark.thorough
@pytest.mark.skipif(torch.cuda.is_available(), reason="every start on a GPU makes this comparison")
@pytest.mark.parametrize("family", ["phi3", "gpt2", "mixtral"])
def test_the_gpus_kernels_take_what_the_modules_give_them(saved, family):
    """In Triton's interpreter."""
    gpu = pytest.importorskip("rollout.ops.gpu")
    ops = ReferenceOps()
    for name in ("rms_norm", "rotate_and_store", "experts"):
        setattr(ops, name, getattr(gpu.GpuOps, name))
    engine = start(saved(family))
    with torch.no_grad():
        require_same_as_plain(engine._runner._model, ops, engine.device, max_length=2)


@pytest.mark.gpu
def test_soft_caps_hold_on_a_gpu(saved):
    with start(saved("gemma2"), "cuda", dtype="float16") as engine:
        groups = engine.generate(random_prompts(EDGE_LENGTHS), PARAMS)
    assert logprob_errors(plain(saved("gemma2")), groups).max() < 0.02


@pytest.mark.gpu
def test_a_model_that_waits_for_the_device_runs_without_graphs_and_says_so(saved, caplog):
    folder = saved("mixtral", hidden_act="relu")
    with start(folder, "cuda") as engine:
        assert not engine._runner.uses_graphs
        groups = engine.generate(random_prompts(EDGE_LENGTHS), PARAMS)
    assert "without CUDA graphs" in caplog.text
    assert_as_accurate_as_transformers(folder, groups, torch.bfloat16, "cuda")


@pytest.mark.thorough
def test_gpt2_generates_as_transformers_does():
    name = "openai-community/gpt2"
    engine, reference = Engine(name, device="cpu", max_model_len=64, max_batch_size=4), plain(name)
    groups = engine.generate(
        ["The capital of France is", "One, two,"], SamplingParams(temperature=0, max_tokens=16)
    )
    for group in groups:
        assert group.samples[0].token_ids == transformers_greedy(reference, group.prompt_ids, 16)
    assert logprob_errors(reference, groups).max() < 1e-3


def test_it_says_that_it_is_in_use(saved, caplog):
    assert Engine(saved("qwen3"), device="cpu").implementation == "native"
    assert "general path" not in caplog.text
    assert Engine(saved("granite"), device="cpu").implementation == "transformers"
    assert "granite runs on the general path" in caplog.text


def test_every_block_of_qwen3_runs_on_fused_kernels(saved):
    found = analysis_of(saved("qwen3"))
    assert len(found.replacements.attentions) == len(found.replacements.mlps) == model_survey.LAYERS
    assert len(found.replacements.norms) == 4 * model_survey.LAYERS + 1
    assert found.waits == ()


def test_a_clamp_that_todays_weights_never_reach_is_kept(saved):
    assert analysis_of(saved("olmo")).replacements.attentions
    assert not analysis_of(saved("olmo", clip_qkv=500.0)).replacements.attentions


def test_a_window_is_found_however_long_it_is(saved):
    folder = saved("olmo3", sliding_window=4096, max_position_embeddings=65_536)
    assert [layer.window for layer in analysis_of(folder).attention_layers] == [4096, None, 4096, None]


def test_a_rotation_that_grows_past_the_context_needs_no_wait(saved, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model_survey.tiny_model("cohere", rope_parameters=rope).save_pretrained(tmp_path)
    assert analysis_of(tmp_path).waits == ()
    assert model_survey.largest_error(start(tmp_path), plain(tmp_path)) < 1e-3


def before_each_mlp(monkeypatch, change):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda self, hidden: forward(self, change(self, hidden))
    )


@pytest.mark.parametrize(
    ("change", "wait"),
    [
        (lambda _, hidden: hidden if hidden.isfinite().all() else -hidden, "_local_scalar_dense|is_nonzero"),
        (lambda _, hidden: hidden * torch.tensor([2.0], device=hidden.device), "lift_fresh"),
        (lambda _, hidden: hidden + hidden[hidden.isnan()].sum(), "an index by a mask"),
        (lambda _, hidden: hidden + torch.ones(1).to(hidden.device), "ones on the host"),
    ],
)
def test_a_wait_for_the_device_is_found(saved, monkeypatch, change, wait):
    before_each_mlp(monkeypatch, change)
    assert set(analysis_of(saved("llama")).waits) & set(wait.split("|"))


def keeping_a_tensor(module, hidden):
    module.last = hidden
    return hidden


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, hidden: hidden + 0.05 * hidden.roll(1, dims=1), "depends on its neighbours"),
        (lambda _, hidden: hidden + (torch.arange(hidden.shape[1]) // 8192)[:, None], "place in the batch"),
        (keeping_a_tensor, "keeps tensors.*mlp.last"),
    ],
)
def test_modules_that_would_be_wrong_in_a_shared_row_are_refused(saved, monkeypatch, change, message):
    before_each_mlp(monkeypatch, change)
    with pytest.raises(RolloutError, match=f"'llama'.*{message}"):
        start(saved("llama"))


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("bloom", {}, "does not use transformers' attention interface"),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, r"convolutional layers \(conv\)"),
        ("llama4_text", {}, "attention is in chunks"),
        ("bert", {"is_decoder": False}, "not causal"),
        ("roberta", {}, "numbering of positions"),
        ("falcon", {"alibi": True}, "masks itself|attention interface"),
        ("bart", {}, "place in the batch"),
        ("doge", {}, "masks itself"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, model_type, changes, message):
    settings = model_survey.small_settings(AutoConfig.for_model(model_type)) | changes
    type(AutoConfig.for_model(model_type))(**settings).save_pretrained(tmp_path)
    with pytest.raises(RolloutError, match=f"'{model_type}'.*({message})"):
        Engine(tmp_path, device="cpu", load_format="dummy")


def test_tensor_parallel_is_refused_by_name(saved):
    with pytest.raises(RolloutError, match=r"'granite'.*no tensor parallel"):
        build_model(read_config(saved("granite")), TensorRanks(2))


def test_the_start_compares_with_the_plain_model(saved, monkeypatch):
    folder = saved("granite")
    analysis_of(folder)
    monkeypatch.setattr(ReferenceOps, "rms_norm", lambda _, hidden, *rest: hidden)
    with pytest.raises(RolloutError, match="differ from the plain model's"):
        start(folder)


def test_a_folders_own_code_and_kernels_are_not_run(tmp_path):
    model_survey.tiny_model("granite").save_pretrained(tmp_path)
    (tmp_path / "code.py").write_text("raise SystemExit('It ran.')")
    path, classes = (
        tmp_path / "config.json",
        {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"},
    )
    asked = {"auto_map": classes, "attn_implementation": "./kernel", "experts_implementation": "./kernel"}
    path.write_text(json.dumps(json.loads(path.read_text()) | asked))
    assert Engine(tmp_path, device="cpu").is_ready


def test_a_class_that_the_user_registers_runs(tmp_path):
    class OwnConfig(LlamaConfig):
        model_type = "own_decoder"

    class OwnForCausalLM(LlamaForCausalLM):
        config_class = OwnConfig

    AutoConfig.register("own_decoder", OwnConfig)
    AutoModelForCausalLM.register(OwnConfig, OwnForCausalLM)
    model_survey.tiny_model("own_decoder").save_pretrained(tmp_path)
    assert model_survey.largest_error(Engine(tmp_path, device="cpu"), plain(tmp_path)) < 1e-3


def test_the_survey_tells_a_match_from_a_refusal_and_from_a_fault(tmp_path, monkeypatch):
    assert model_survey.try_type("opt", "auto", tmp_path / "opt")[0] == model_survey.MATCHES
    assert model_survey.try_type("bloom", "auto", tmp_path / "bloom")[0] == model_survey.REFUSED
    monkeypatch.setattr(ReferenceOps, "logits", lambda _, hidden, weight: 1.01 * hidden @ weight.T)
    assert model_survey.try_type("llama", "auto", tmp_path / "llama")[0] == model_survey.WRONG
