"""What a saved model takes over from the one that training began with: all but the trained weights."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from transformers import AutoConfig, AutoModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rollout.engine.tokenizer_files import has_tokenizer
from rollout.errors import RolloutError
from rollout.models.general.transformers_internals import stored_buffers
from rollout.models.parameters import SCALES
from rollout.models.registry import read_json
from rollout.models.vision.families import FAMILIES, Family
from rollout.ops import fp8
from rollout.training.saved_names import SavedNames
from rollout.weights.adapter_base import fingerprint
from rollout.weights.file_names import TEMPLATE_FILES, is_accompanying
from rollout.weights.files import weight_files
from rollout.weights.stored import require_intact, stored_checksums
from rollout.weights.tensor_names import is_unused, name_in_tower

logger = logging.getLogger(__name__)
RANDOM_SPREAD = 0.02
# By name, since the source may itself be a checkpoint, with an optimizer and a run's state in it.
TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATE_FILES,
    "vocab.json",
    "merges.txt",
)
# They describe the source's own weight files, or name kernels that transformers would download.
DROPPED_SETTINGS = (
    "quantization_config",
    "transformers_weights",
    "attn_implementation",
    "_attn_implementation_internal",
)


class SourceModel:
    def __init__(self, folder: Path, model: Any, adapter: Path | None = None, merges: bool = True) -> None:
        """Reads all that a save needs, as the folders may go or change. `model` is the trained text model.

        `adapter` is one that training began with. Unless it `merges`, a save holds only an adapter.
        """
        self.folder = folder
        self._model = model
        self._config = read_json(folder / "config.json")
        has_vision = self._config["model_type"] in FAMILIES or "text_config" in self._config
        text_module = FAMILIES.get(self._config["model_type"], Family()).text_module if has_vision else None
        text_class = type(model).__name__
        if not self._config.get("architectures"):
            whole_class = text_class.replace("ForCausalLM", "ForConditionalGeneration")
            self._config["architectures"] = [whole_class if has_vision else text_class]
        self.loads_without_vision = (
            MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(self._config["model_type"]) == text_class
        )
        """Whether AutoModelForCausalLM builds only the text model."""
        file_of = _files_by_tensor(folder)
        self.names = replace(SavedNames.among(file_of), text_module=text_module)
        self._random_config = None
        if has_vision and not file_of:
            self._random_config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        writes = not dist.is_initialized() or dist.get_rank() == 0
        self._files = _read_files(folder, adapter) if writes else {}
        self._trains_tower = any(name_in_tower(name) for name, _ in model.named_parameters())
        self._unused = {
            name: _read(path, name)
            for name, path in file_of.items()
            if writes and merges and self._is_kept(name)
        }
        self.fingerprint = fingerprint(folder) if writes and file_of and not merges else {}

    def untrained_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, buffer in stored_buffers(self._model).items():
            yield from self.names.split(name, buffer)
        yield from self.unused_tensors()

    def unused_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Those for images and speculation, as they are. FP8 is dequantised, like the rest."""
        if self._random_config:
            yield from self._random_vision_tensors()
        for name, tensor in self._unused.items():
            if not name.endswith(SCALES):
                if name + SCALES in self._unused:
                    scales = fp8.scales_by_row(self._unused[name + SCALES], tensor.shape[-2])
                    tensor = fp8.dequantise(tensor, scales)
                yield name, tensor

    def write_config(self, destination: Path, dtype: str = "float32") -> None:
        """As the source spells it, which older readers understand."""
        if self._random_config:
            logger.warning("%s has no weights, so the checkpoint's vision model is random.", self.folder)
        config = _in_dtype(self._config, dtype) | {"dtype": dtype}
        (destination / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def copy_files(self, destination: Path) -> None:
        """The tokenizer, the generation config, licences and the like."""
        for name, content in self._files.items():
            (destination / name).parent.mkdir(exist_ok=True)
            (destination / name).write_bytes(content)

    def _is_kept(self, name: str) -> bool:
        return is_unused(name) and not (self._trains_tower and name_in_tower(name))

    def _random_vision_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        with torch.device("meta"):
            whole = AutoModel.from_config(
                self._random_config, attn_implementation="eager", trust_remote_code=False
            )
        generator = torch.Generator().manual_seed(0)
        for name, tensor in whole.state_dict(prefix="model.").items():
            if self._is_kept(name):
                yield name, torch.randn(tensor.shape, generator=generator) * RANDOM_SPREAD


def _read_files(folder: Path, adapter: Path | None) -> dict[Path, bytes]:
    """An adapter's files win, and the files of two tokenizers are never mixed."""
    paths = _files_to_copy(folder)
    if adapter:
        replaced = _matching(folder, *TOKENIZER_FILES) if has_tokenizer(adapter) else set()
        paths = {name: path for name, path in paths.items() if name not in replaced} | _files_to_copy(adapter)
    return {name: path.read_bytes() for name, path in paths.items()}


def _files_to_copy(folder: Path) -> dict[Path, Path]:
    accompanying = {name for name in _matching(folder, "*", "*/*") if is_accompanying(name.as_posix())}
    names = _matching(folder, "generation_config.json", *TOKENIZER_FILES) | accompanying
    return {name: folder / name for name in names}


def _matching(folder: Path, *patterns: str) -> set[Path]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder) for path in paths if path.is_file()}


def _read(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        tensor = file.get_tensor(name).clone()  # or it would be a view of the file
        require_intact(name, tensor, stored_checksums(file), path)
    return tensor


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    try:
        paths = weight_files(folder)
    except RolloutError:  # load_format=dummy needs none
        return {}
    file_of = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            file_of.update(dict.fromkeys(file.keys(), path))
    return file_of


def _in_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in DROPPED_SETTINGS}
    for key in kept.keys() & {"dtype", "torch_dtype"}:
        kept[key] = dtype
    if "text_config" in kept:
        kept["text_config"] = _in_dtype(kept["text_config"], dtype)
    return kept
