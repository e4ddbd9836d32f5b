"""Tiny random models, and transformers as the reference for them."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
ARCHITECTURES = {
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3": {"model_type": "llama", "rope_parameters": LLAMA3_ROPE},
    "llama-linear": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 4.0},
    },
    "qwen2": {"model_type": "qwen2", "hidden_size": 256},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
}


def save_tiny_model(folder, architecture, *, seed=0, tokenizer=False, shard_size="1GB", **changes):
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
    config = AutoConfig.for_model(**settings | ARCHITECTURES[architecture] | changes)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Fresh biases are 0 and norms 1, which would hide a tensor that is never loaded.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, parameter.shape[-1] ** -0.5 * 1.5)
            parameter.copy_(parameter.bfloat16())  # so that every dtype loads the same values
    model.save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return folder


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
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


@torch.no_grad()
def reference_logits(model, prompt_ids, token_ids):
    """The logits that predict each of token_ids."""
    ids = torch.tensor([prompt_ids + token_ids[:-1]], device=model.device)
    return model(ids).logits[0, len(prompt_ids) - 1 :].float().cpu()


def reference_logprobs(model, prompt_ids, token_ids, temperature=1.0):
    logprobs = (reference_logits(model, prompt_ids, token_ids) / temperature).log_softmax(-1)
    return logprobs[range(len(token_ids)), token_ids]


def logprob_errors(model, groups, temperature=1.0):
    errors = [
        reference_logprobs(model, group.prompt_ids, sample.token_ids, temperature)
        - torch.tensor(sample.logprobs)
        for group in groups
        for sample in group.samples
    ]
    return torch.cat(errors).abs()


def assert_as_accurate_as_transformers(folder, groups, dtype, device):
    exact, rounded = load_reference(folder, device=device), load_reference(folder, dtype, device)
    pairs = [(group.prompt_ids, sample.token_ids) for group in groups for sample in group.samples]
    theirs = torch.cat(
        [reference_logprobs(exact, *pair) - reference_logprobs(rounded, *pair) for pair in pairs]
    )
    ours = logprob_errors(exact, groups)
    assert ours.mean() <= 1.5 * theirs.abs().mean()
    assert ours.max() <= 2 * theirs.abs().max()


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
    pool = engine._scheduler.pages
    return pool.count - pool.available
