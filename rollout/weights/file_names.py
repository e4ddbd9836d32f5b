"""Which of a model's files hold its weights, and which go with them into a checkpoint."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

from rollout.errors import RolloutError
from rollout.models.registry import read_json

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
TEMPLATE_FILES = ("*.jinja", "additional_chat_templates/*.jinja")
# Those that loading a language model does not ask for, in their usual spellings.
ACCOMPANYING_FILES = (
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    *(
        spelling + suffix
        for word in ("LICENSE", "LICENCE", "NOTICE", "COPYING")
        for spelling in (word, word.capitalize(), word.lower())
        for suffix in ("", ".txt", ".md")
    ),
    "LICENSE-MODEL",
    "MODEL_LICENSE",
    "USE_POLICY.md",
)
_LEGAL_TEXT = re.compile(r"(?<![a-z])(licen[cs]es?|notices?|copying|copyright|use_policy)(?![a-z])")
_WEIGHTS_OR_CODE = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".py")


def is_accompanying(name: str) -> bool:
    """Whether a path within a model is a processor's file, a licence or a notice, or in a folder of those."""
    if name == "chat_template.json" or ("/" not in name and fnmatchcase(name, "*processor_config.json")):
        return True
    name = name.lower()
    return bool(_LEGAL_TEXT.search(name.partition("/")[0])) and not name.endswith(_WEIGHTS_OR_CODE)


def adapter_folder(folder: Path) -> Path:
    """Checkpoints of formats 1 and 2 hold a merged model, and their adapter one level down."""
    is_below = not (folder / ADAPTER_CONFIG).exists() and (folder / "adapter" / ADAPTER_CONFIG).exists()
    return folder / "adapter" if is_below else folder


def weight_entry_points(folder: Path) -> tuple[str, ...]:
    """The files that may hold or list the weights, in the order in which transformers tries them."""
    config = folder / "config.json"
    named = read_json(config).get("transformers_weights") if config.is_file() else None
    if isinstance(named, str) and named.endswith((".safetensors", INDEX_SUFFIX)):  # and so never a pickle
        return (named,)
    return SINGLE_FILE, INDEX_FILE


def shard_names(folder: Path, entry_point: str) -> list[str]:
    if not entry_point.endswith(INDEX_SUFFIX):
        return [entry_point]
    try:
        return sorted(set(read_weight_map(folder / entry_point).values()))
    except (OSError, ValueError) as error:
        raise RolloutError(f"Cannot read {folder / entry_point}: {error}. Fetch it again.") from error


def read_weight_map(index: Path) -> dict[str, str]:
    """The file of each tensor. It raises OSError or ValueError, as the remedy depends on the caller."""
    match json.loads(index.read_bytes()):
        case {"weight_map": dict(files)} if all(isinstance(name, str) for name in files.values()):
            return files
    raise ValueError("its weight_map names no files")
