"""Tries a tiny random model of every causal language model type in the installed transformers.

    python benchmarks/model_survey.py [TYPE...] [--implementation transformers]

Each type matches transformers on a CPU in fp32, is refused, has no tiny model, or is WRONG. Any of the last
makes the exit status 1. Each runs in a process of its own, with limits on its size and its time.
"""

import argparse
import copy
import logging
import multiprocessing
import random
import sys
import tempfile
import warnings
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rollout import Engine, RolloutError, SamplingParams
from rollout.models.registry import read_config
from rollout.training.delta_rule import fla_hidden

MOST_PARAMETERS, MOST_SECONDS, TOLERANCE = 80_000_000, 120, 1e-3
VOCAB, CONTEXT, WINDOW, LAYERS = 320, 256, 24, 4
PROMPT_LENGTHS = (1, 15, 16, 17, 23, 24, 25, 31, 32, 33, 70)  # pages have 16 tokens, and chunks 32
MATCHES, REFUSED, NO_MODEL, WRONG = "matches", "refused", "no tiny model", "WRONG"
# A setting that a config has gets the small value that stands by its name.
SMALL_VALUES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    CONTEXT: "max_position_embeddings n_positions max_target_positions max_seq_len",
    WINDOW: "sliding_window attention_chunk_size window_size sliding_window_size",
    64: "hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim lru_width",
    96: "intermediate_size ffn_dim n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size mlp_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size "
    "shared_experts_intermediate_size shared_intermediate_size q_lora_rank "
    "kv_lora_rank expert_ffn_hidden_size moe_shared_expert_intermediate_size o_lora_rank",
    16: "head_dim v_head_dim kv_channels d_head global_head_dim hidden_size_per_layer_input swa_head_dim "
    "index_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts n_routed_experts "
    "moe_num_experts",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "attention_heads swa_num_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts n_group swa_num_key_value_heads "
    "eos_token_id",
    1: "topk_group first_k_dense_replace bos_token_id n_shared_experts",
    0: "pad_token_id num_kv_shared_layers",
}
SMALL = {name: value for value, names in SMALL_VALUES.items() for name in names.split()}
SET_IF_NONE = (
    "n_shared_experts",
    "num_key_value_heads",
    "head_dim",
    "n_routed_experts",
    "num_experts_per_tok",
    "n_group",
    "topk_group",
)
# What the rules above cannot work out.
NO_TOWERS = {"vision_config": None, "audio_config": None}
SPECIAL: dict[str, dict[str, Any]] = {
    "blt": {"encoder_hash_byte_group_vocab": 100},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4": NO_TOWERS,
    "gemma4_text": {"global_head_dim": 32, "num_kv_shared_layers": 2},
    "gemma4_unified": NO_TOWERS,
    "gemma4_unified_text": {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"kv_source_layers": [0, 1, 2, 3], "index_layers": [1, 3], "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 64,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16]},
    "zaya": {"num_experts_per_tok": 1},
}


def small_settings(config: Any) -> dict[str, Any]:
    defaults, settings = config.to_dict(), {}
    defaults.pop("per_layer_config", None)  # a config works it out from its other settings
    depth = defaults.get("num_hidden_layers")
    for name, value in defaults.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = value | small_settings(part)
            settings[name].pop("per_layer_config", None)
        elif name in SMALL and (type(value) is int or (value is None and name in SET_IF_NONE)):
            settings[name] = SMALL[name]
        elif isinstance(value, list) and len(value) == depth:  # one for each layer, and some of every kind
            kinds = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
            settings[name] = [SMALL[name]] * LAYERS if name in SMALL else kinds * (LAYERS // 2)
    if "is_decoder" in defaults:
        settings["is_decoder"] = True
    if "kv_lora_rank" in defaults:  # latent attention has a key for each query, and its own head size
        settings |= {
            "num_key_value_heads": SMALL["num_attention_heads"],
            "head_dim": SMALL["qk_rope_head_dim"],
        }
        settings["qk_head_dim"] = SMALL["qk_rope_head_dim"] + SMALL["qk_nope_head_dim"]
    return settings | copy.deepcopy(SPECIAL.get(config.model_type, {}))


def tiny_model(model_type: str, seed: int = 0, **changes: Any) -> Any:
    config_class = CONFIG_MAPPING[model_type]
    config = config_class(**small_settings(config_class()) | changes)
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    parameters = dict(model.named_parameters())
    for name, tensor in model.state_dict().items():
        # Fresh biases and norms are constant, which would hide a tensor that is never loaded.
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        if tensor.ndim > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        elif tensor.numel() > 1 or name in parameters:
            tensor.normal_(tensor.mean().item(), 0.15)
    return model.eval()


@torch.no_grad()
def largest_error(engine: Engine, reference: Any) -> float:
    """Infinite if a greedy token differs, other than in a tie."""
    rng = random.Random(0)
    prompts = [[rng.randrange(3, 256) for _ in range(length)] for length in PROMPT_LENGTHS]
    prompts.append(prompts[-1][:50] + prompts[1])  # for the prefix cache
    errors = []
    for group in engine.generate(prompts, SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)):
        for sample in group.samples:
            tokens = torch.tensor([group.prompt_ids + sample.token_ids[:-1]])
            logits = reference(input_ids=tokens, use_cache=False).logits[0, len(group.prompt_ids) - 1 :]
            logprobs = logits.float().log_softmax(-1)
            expected = logprobs[range(len(logprobs)), sample.token_ids]
            if (logprobs.amax(-1) - expected).max() > 1e-5:
                return float("inf")
            errors.append((expected - torch.tensor(sample.logprobs)).abs().max())
    return torch.stack(errors).max().item()


def full_size_verdict(model_type: str, folder: str) -> str:
    try:
        CONFIG_MAPPING[model_type]().save_pretrained(folder)
        read_config(Path(folder))
    except RolloutError:
        return "its default config is refused"
    except Exception:
        return "it has no default config"
    return "its default config is accepted"


def try_type(model_type: str, implementation: str, folder: str) -> tuple[str, str]:
    try:
        tiny_model(model_type).save_pretrained(folder)
        reference = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    except Exception as error:
        return NO_MODEL, f"{full_size_verdict(model_type, folder)}; {type(error).__name__}: {error}"
    settings = {"max_model_len": 96, "prefill_chunk_tokens": 32, "max_batch_size": 32, "poison_on_wake": True}
    try:
        engine = Engine(folder, device="cpu", implementation=implementation, **settings)
    except RolloutError as error:
        return REFUSED, str(error)
    as_loaded = largest_error(engine, reference)
    engine.sleep(level=2)
    engine.wake_up()
    engine.update_weights(reference.named_parameters())
    errors = as_loaded, largest_error(engine, reference)
    if unowned := engine.audit():
        return WRONG, f"no wake policy for {unowned}"
    verdict = MATCHES if all(error <= TOLERANCE for error in errors) else WRONG
    return verdict, f"{engine.implementation}, off by {max(errors):.1e}"


def try_in_child(model_type: str, implementation: str, folder: str, results: Connection) -> None:
    try:
        with fla_hidden():  # whose kernels some releases of transformers would call on a CPU
            results.send(try_type(model_type, implementation, folder))
    except Exception as error:
        results.send((WRONG, f"neither ran nor was refused: {type(error).__name__}: {error}"))


def try_within_limits(model_type: str, implementation: str) -> tuple[str, str]:
    context = multiprocessing.get_context("fork")  # so that the imports are paid for once
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=try_in_child, args=(model_type, implementation, folder, sender))
        child.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(MOST_SECONDS) else (WRONG, f"took over {MOST_SECONDS} s")
        except EOFError:
            return WRONG, "its process died"
        finally:
            child.kill()
            child.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--implementation", default="auto")
    options = parser.parse_args()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        try_type("llama", "transformers", folder)  # makes the imports that all share
    by_verdict = defaultdict(list)
    for model_type in options.types:
        verdict, detail = try_within_limits(model_type, options.implementation)
        by_verdict[verdict].append(model_type)
        print(f"{model_type:28}{verdict:15}{' '.join(detail.split())[:240]}", flush=True)
    print(f"\n{len(options.types)} types, in transformers {transformers.__version__}")
    for verdict in (MATCHES, REFUSED, NO_MODEL, WRONG):
        print(f"{verdict}, {len(by_verdict[verdict])}: {', '.join(by_verdict[verdict])}")
    return int(bool(by_verdict[WRONG]))


if __name__ == "__main__":
    sys.exit(main())
