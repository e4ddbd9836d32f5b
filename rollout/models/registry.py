"""The supported architectures, and the reading of a model's config."""

import json
from pathlib import Path
from typing import Any

from rollout.errors import RolloutError
from rollout.models import llama, qwen2, qwen3
from rollout.models.decoder import BuildLayer, Decoder
from rollout.models.layers import head_dim_of
from rollout.models.rotary import rotary_frequencies

ARCHITECTURES: dict[str, BuildLayer] = {
    "llama": llama.build_layer,
    "qwen2": qwen2.build_layer,
    "qwen3": qwen3.build_layer,
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RolloutError(f"Cannot read {path}: {error}. Restore the file.") from error
    if not isinstance(content, dict):
        raise RolloutError(f"{path} must hold a JSON object. Restore the file.")
    return content


def read_config(folder: Path) -> Any:
    """The transformers config of a model that the engine can run exactly; anything else is refused."""
    from transformers import AutoConfig  # slow to import

    path = folder / "config.json"
    raw = read_json(path)
    classes = raw.get("architectures") or []
    if raw.get("model_type") not in list(ARCHITECTURES) or not all("CausalLM" in name for name in classes):
        raise RolloutError(
            f"Unsupported architecture {raw.get('model_type')!r} {classes} in {path}. "
            f"Use a causal language model whose model_type is one of {', '.join(ARCHITECTURES)}."
        )
    if raw.get("quantization_config"):
        raise RolloutError(f"{path} describes a quantized model. Use its unquantized weights.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validation errors have no common base
        raise RolloutError(f"{path} is not a valid config: {error}") from error
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        raise RolloutError(f"{path} asks for sliding-window attention. Use a model with full attention.")
    # Both refuse what they cannot compute, and neither allocates.
    rotary_frequencies(config.rope_parameters, head_dim_of(config))
    build_model(config)
    return config


def build_model(config: Any) -> Decoder:
    return Decoder(config, ARCHITECTURES[config.model_type])
