"""The supported architectures, and the reading of a model's config."""

import json
from pathlib import Path
from typing import Any

from rollout.errors import RolloutError, list_some, require_choice
from rollout.models import families, hybrids
from rollout.models.decoder import Architecture, Decoder
from rollout.models.description import FULL_ATTENTION, LINEAR_ATTENTION, SLIDING_ATTENTION, layer_types_of
from rollout.models.general.model import GeneralModel
from rollout.models.general.transformers_internals import causal_lm_class
from rollout.models.parameters import Parameters
from rollout.models.sharding import TensorRanks
from rollout.models.versions import require_working_transformers
from rollout.models.vision.families import text_config_of
from rollout.ops import fp8
from rollout.ops.quantization import FORMATS

ARCHITECTURES = {
    "llama": Architecture(families.llama),
    "mistral": Architecture(families.mistral),
    "gemma3_text": families.GEMMA3,
    "gpt_oss": Architecture(families.gpt_oss),
    "qwen2": Architecture(families.qwen2),
    "qwen3": Architecture(families.qwen3),
    "qwen3_moe": Architecture(families.qwen3_moe),
    "qwen3_next": hybrids.QWEN3_NEXT,
    "qwen3_5_text": hybrids.QWEN3_5,
    "qwen3_5_moe_text": hybrids.QWEN3_5,
}
CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")
QUANTIZATIONS = (None, *FORMATS)
IMPLEMENTATIONS = ("auto", "native", "transformers")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RolloutError(f"Cannot read {path}: {error}. Restore the file.") from error
    if not isinstance(content, dict):
        raise RolloutError(f"{path} must hold a JSON object. Restore the file.")
    return content


def read_config(folder: Path, as_critic: bool = False) -> Any:
    """The transformers config of a text model that either path can run exactly; anything else is refused.

    A critic has no use for a language model's head, so it may be a classifier on such a model's layers.
    """
    path = folder / "config.json"
    raw = read_json(path)
    kind, classes = raw.get("model_type"), raw.get("architectures") or []
    quantization = raw.get("quantization_config")
    if kind == "gpt_oss" and isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4":
        quantization = None  # its weights are dequantised as they are read
    if quantization and not _is_block_fp8(quantization):
        raise RolloutError(
            f"{path} describes a quantized model, and neither one in FP8 with blocks of {fp8.BLOCK} nor "
            "gpt-oss in MXFP4. Use its unquantized weights."
        )
    whole = _parse_config(path, raw)
    config = text_config_of(whole)
    endings = ("ForCausalLM",) if config is whole else ("ForCausalLM", "ForConditionalGeneration")
    if as_critic and classes and all(str(name).endswith(CLASSIFIERS) for name in classes):
        if whole.num_labels != 1:
            raise RolloutError(
                f"{path} describes a classifier with {whole.num_labels} labels, and a value is one number. "
                "Use a reward model with one label, or a language model."
            )
        config.tie_word_embeddings = True  # so that no head is looked for in its files
    elif not all(str(name).endswith(endings) or name == _causal_class_name(config) for name in classes):
        raise RolloutError(
            f"Unsupported architecture {kind!r} {classes} in {path}. Use a causal language model."
        )
    vars(config).pop("quantization_config", None)
    if quantization:
        config.quantization_config = quantization
    if not hasattr(config, "eos_token_id"):
        config.eos_token_id = None
    build_model(config)  # it refuses what it cannot compute, and allocates nothing
    return config


def read_whole_config(folder: Path) -> Any:
    """With the parts for images too."""
    return _parse_config(folder / "config.json", read_json(folder / "config.json"))


def build_model(
    config: Any,
    ranks: TensorRanks | None = None,
    quantization: str | None = None,
    implementation: str = "auto",
) -> Decoder | GeneralModel:
    require_choice("quantization", quantization, QUANTIZATIONS)
    require_choice("implementation", implementation, IMPLEMENTATIONS)
    ranks, quantization = ranks or TensorRanks(), quantization_of(config, quantization)
    if implementation == "transformers":
        return _general_model(config, ranks, quantization)
    if not (obstacle := native_obstacle(config)):
        return Decoder(config, ARCHITECTURES[config.model_type], Parameters(ranks, quantization))
    if implementation == "native":
        raise RolloutError(f"{obstacle} With implementation=auto, the general path is tried.")
    try:
        return _general_model(config, ranks, quantization)
    except RolloutError as error:
        if config.model_type not in ARCHITECTURES:
            raise
        raise RolloutError(f"{obstacle} {error}") from error


def native_obstacle(config: Any) -> str | None:
    """Why the native path cannot run the model, if it cannot."""
    if config.model_type not in ARCHITECTURES:
        return f"The native path lacks {config.model_type!r}. It has {', '.join(ARCHITECTURES)}."
    try:
        _require_known_layers(config)
        Decoder(config, ARCHITECTURES[config.model_type], Parameters(TensorRanks())).rotations()
    except RolloutError as error:
        return str(error)
    return None


def quantization_of(config: Any, asked: str | None) -> str | None:
    """The format that an engine holds the model's matrices in."""
    if not getattr(config, "quantization_config", None):
        return asked
    if asked not in (None, "fp8"):
        raise RolloutError(
            f"The model is stored in FP8, and quantization={asked} would round it a second time. "
            "Use its unquantized weights, or leave quantization unset."
        )
    return "fp8"


def _general_model(config: Any, ranks: TensorRanks, quantization: str | None) -> GeneralModel:
    for what, is_asked in (("tensor parallel", ranks.count > 1), ("FP8 weights or int4 ones", quantization)):
        if is_asked:
            raise RolloutError(f"The general path, which {config.model_type!r} would run on, has no {what}.")
    return GeneralModel(config)


def _parse_config(path: Path, raw: dict[str, Any]) -> Any:
    try:
        from transformers import CONFIG_MAPPING, AutoConfig  # slow to import

        if raw.get("model_type") in CONFIG_MAPPING:
            return AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    except Exception as error:  # transformers' validation errors have no common base
        require_working_transformers()
        raise RolloutError(f"{path} is not a valid config: {error}") from error
    remedy = "Use a causal language model that it has, or a later release."
    if "auto_map" in raw:
        remedy = (
            "The model's own code is never run unasked: if you trust it, import it and register its classes "
            "with AutoConfig and AutoModelForCausalLM."
        )
    raise RolloutError(
        f"Unsupported architecture {raw.get('model_type')!r} in {path}: transformers lacks it. {remedy}"
    )


def _causal_class_name(config: Any) -> str | None:
    return getattr(causal_lm_class(config), "__name__", None)


def _is_block_fp8(settings: Any) -> bool:
    return (
        isinstance(settings, dict)
        and (settings.get("quant_method"), settings.get("fmt", "e4m3")) == ("fp8", "e4m3")
        and settings.get("weight_block_size") == [fp8.BLOCK, fp8.BLOCK]
    )


def _require_known_layers(config: Any) -> None:
    is_hybrid, kinds = ARCHITECTURES[config.model_type].is_hybrid, set(layer_types_of(config))
    known = {FULL_ATTENTION, LINEAR_ATTENTION if is_hybrid else SLIDING_ATTENTION}
    if config.model_type == "llama":  # transformers would ignore any other
        known = {FULL_ATTENTION}
    if unknown := kinds - known:
        raise RolloutError(
            f"The model has layers of {list_some(sorted(unknown))}, which {config.model_type} lacks."
        )
    if kinds == {LINEAR_ATTENTION}:
        raise RolloutError("The model has no layer of full attention. Use a model with at least one.")
    if not is_hybrid:
        factor = float(config.rope_parameters.get("partial_rotary_factor", 1))
        require_choice("The model's partial_rotary_factor", factor, (1.0,))
