"""Tiny random models, and transformers as the reference for them."""

import copy
import json
import random
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DynamicCache,
    PreTrainedTokenizerFast,
)

from rollout.ops.quantization import round_trip
from rollout.training.delta_rule import fla_hidden

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 320
BOS, EOS, TOKENIZER_SIZE = 256, 257, 258
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 10_000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
WINDOW = 40
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
SHARED_EXPERT = {**EXPERTS, "shared_expert_intermediate_size": 64}
ARCHITECTURES = {
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3": {"model_type": "llama", "rope_parameters": LLAMA3_ROPE},
    "llama-linear": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 4.0},
    },
    "qwen2": {"model_type": "qwen2", "hidden_size": 256},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3-yarn": {"model_type": "qwen3", "rope_parameters": YARN_ROPE},
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"],
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 48,
        "final_logit_softcapping": 6.0,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "intermediate_size": 48,
        "sliding_window": WINDOW,
        "rope_parameters": YARN_ROPE | {"truncate": False},
    },
    "qwen3_moe": {"model_type": "qwen3_moe", **EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3_next": {"model_type": "qwen3_next", **HYBRID, **SHARED_EXPERT},
    "qwen3_5": {"model_type": "qwen3_5_text", **HYBRID, "tie_word_embeddings": True},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", **HYBRID, **SHARED_EXPERT},
}


def save_tiny_model(
    folder, architecture, *, seed=0, tokenizer=False, answers=True, shard_size="1GB", **changes
):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 512,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**copy.deepcopy(settings | ARCHITECTURES[architecture] | changes))
    with fla_hidden():  # so that the reference shares no kernel with the engine
        model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Fresh biases and norms are constant, which would hide a tensor that is never loaded.
        for name, parameter in model.named_parameters():
            mean = (
                parameter.mean().item() if "norm" in name else -3.0 if "A_log" in name else 0.0
            )  # slow decay
            parameter.normal_(mean, parameter.shape[-1] ** -0.5 * 1.5)
            parameter.copy_(parameter.bfloat16())  # so that every dtype loads the same values
    model.save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer:
        byte_tokenizer(answers).save_pretrained(folder)
    return folder


def rounded_like(engine, model):
    """Gives the model's matrices the values that a quantised engine computes with."""
    for name, weight in model.named_parameters():
        if engine.layout.format_of(name):
            weight.data = round_trip(weight.data.to(engine.dtype), engine.layout.quantization).to(weight)
    return model


def save_fp8_checkpoint(source, folder):
    """In Qwen3's format. Returns the plain model with the very values that it stands for."""
    stored, exact = load_file(source / "model.safetensors"), {}
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        rows = [row.split(128, dim=1) for row in stored[name].split(128)]
        scales = torch.tensor([[block.abs().max() / 400 for block in row] for row in rows])
        spread = torch.kron(scales, torch.ones(128, 128))[: len(stored[name]), : stored[name].shape[1]]
        stored[name], stored[f"{name}_scale_inv"] = (stored[name] / spread).to(torch.float8_e4m3fn), scales
        exact[name] = stored[name].float() * spread
    shutil.copytree(source, folder)
    save_file(load_file(source / "model.safetensors") | exact, folder / "model.safetensors")
    plain = copy.deepcopy(load_reference(folder))  # off the file, which is about to change
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))
    return plain


def save_with_vision(source, kind, folder):
    text = load_reference(source)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    tied = text.config.tie_word_embeddings
    config = AutoConfig.for_model(
        kind, text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=tied
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(folder)
    return whole


def byte_tokenizer(answers=False):
    """With `answers`, a byte that no text has spells an answer, so a random model can earn a reward."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    if answers:
        alphabet[alphabet.index("\xff")] = r"\boxed{7}"
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    template = "<s>{% for message in messages %}{{ message['content'] }}\n{% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def load_reference(folder, dtype=torch.float32, device="cpu"):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()


class RoundingCache(DynamicCache):
    def update(self, keys, values, *rest, **options):
        rounded = (each.to(torch.float8_e4m3fn).to(each.dtype) for each in (keys, values))
        return super().update(*rounded, *rest, **options)


@torch.no_grad()
def reference_logits(model, prompt_ids, token_ids, fp8_cache=False):
    """The logits that predict each of token_ids."""
    ids = torch.tensor([prompt_ids + token_ids[:-1]], device=model.device)
    output = model(ids, past_key_values=RoundingCache() if fp8_cache else None)
    return output.logits[0, len(prompt_ids) - 1 :].float().cpu()


def reference_logprobs(model, prompt_ids, token_ids, temperature=1.0, fp8_cache=False):
    logprobs = (reference_logits(model, prompt_ids, token_ids, fp8_cache) / temperature).log_softmax(-1)
    return logprobs[range(len(token_ids)), token_ids]


def logprob_errors(model, groups, temperature=1.0):
    errors = [
        reference_logprobs(model, group.prompt_ids, sample.token_ids, temperature)
        - torch.tensor(sample.logprobs)
        for group in groups
        for sample in group.samples
    ]
    return torch.cat(errors).abs()


def assert_as_accurate_as_transformers(folder, groups, dtype, device, fp8_cache=False, quantile=1.0):
    exact, rounded = load_reference(folder, device=device), load_reference(folder, dtype, device)
    pairs = [(group.prompt_ids, sample.token_ids) for group in groups for sample in group.samples]
    theirs = torch.cat(
        [
            reference_logprobs(exact, *pair) - reference_logprobs(rounded, *pair, fp8_cache=fp8_cache)
            for pair in pairs
        ]
    )
    ours = logprob_errors(exact, groups)
    assert ours.mean() <= 1.5 * theirs.abs().mean()
    assert ours.quantile(quantile) <= 2 * theirs.abs().quantile(quantile)


def random_prompts(lengths, seed=0, vocab=256):
    rng = random.Random(seed)
    return [[rng.randrange(vocab) for _ in range(length)] for length in lengths]


def tokens_of(groups):
    return [[sample.token_ids for sample in group.samples] for group in groups]


def drawn(groups):
    """All that was sampled, apart from the weight versions."""
    return [[(sample.token_ids, sample.logprobs) for sample in group.samples] for group in groups]


def run_to_end(engine):
    ended = {}
    while engine.has_requests:
        ended |= engine.step()
    return ended


def leaked_pages(engine):
    return engine._scheduler.space.held
