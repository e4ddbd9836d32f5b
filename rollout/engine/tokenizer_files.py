"""Loads a model's tokenizer, and sees that it does not mangle text."""

from pathlib import Path
from typing import Any

from rollout.errors import RolloutError
from rollout.models.registry import read_json

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TEMPLATE_FILE = "chat_template.jinja"
PROBE = "It is 12 o'clock,\nin a café."
BYTE_LEVEL_SPACE = "Ġ"


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def load_with_adapter(folder: Path, adapter: Path | None) -> Any:
    """A tokenizer or a chat template that was saved with the adapter takes the place of the model's."""
    if adapter and has_tokenizer(adapter):
        return load_tokenizer(adapter)
    tokenizer = load_tokenizer(folder)
    if adapter and tokenizer is not None and (adapter / TEMPLATE_FILE).is_file():
        tokenizer.chat_template = (adapter / TEMPLATE_FILE).read_text(encoding="utf-8")
    return tokenizer


def processors_template(folder: Path) -> str | None:
    path = folder / "chat_template.json"
    return read_json(path).get("chat_template") if path.is_file() else None


def load_tokenizer(folder: Path) -> Any:
    """None if the folder has no tokenizer."""
    if not has_tokenizer(folder):
        return None
    from transformers import AutoTokenizer, PreTrainedTokenizerFast  # slow to import

    tokenizer = _load(AutoTokenizer, folder)
    if type(tokenizer).__name__ == "MistralCommonBackend":  # which has neither a template nor added tokens
        tokenizer = _load(PreTrainedTokenizerFast, folder)
    if _round_trip(tokenizer) == PROBE:
        return tokenizer
    # The class in tokenizer_config.json imposes its own rules on the vocabulary, and may be the wrong one.
    if (folder / "tokenizer.json").is_file():
        as_written = _load(PreTrainedTokenizerFast, folder)
        if _round_trip(as_written) == PROBE:
            return as_written
    # A tokenizer may normalise text or lack characters, but one that has a token for the space must use it.
    if BYTE_LEVEL_SPACE in tokenizer.get_vocab() and " " not in _round_trip(tokenizer):
        raise RolloutError(
            f"The tokenizer in {folder} turns {PROBE!r} into {_round_trip(tokenizer)!r}, as its byte-level "
            "vocabulary was loaded or saved by a class of another kind. Use the model's original "
            'tokenizer.json, and set tokenizer_class to "PreTrainedTokenizerFast" in tokenizer_config.json.'
        )
    return tokenizer


def _load(tokenizer_class: Any, folder: Path) -> Any:
    try:
        return tokenizer_class.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise RolloutError(f"Cannot load the tokenizer in {folder}: {error}") from error


def _round_trip(tokenizer: Any) -> str:
    try:
        token_ids = tokenizer.encode(PROBE, add_special_tokens=False, verbose=False)
    except Exception:  # a small vocabulary with no token for the unknown
        return ""
    return tokenizer.decode(token_ids, clean_up_tokenization_spaces=False).strip()
