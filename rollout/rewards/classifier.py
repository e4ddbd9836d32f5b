"""`reward=classifier`: the input of a sequence classifier, and the reward in its logits."""

import math
import sys
from pathlib import Path
from typing import Any

import torch

from rollout.config import ClassifierConfig
from rollout.engine.tokenizer_files import load_tokenizer
from rollout.episodes.episode import Verdict
from rollout.errors import RolloutError, require_integer
from rollout.models.registry import read_json
from rollout.models.rotary import longest_context
from rollout.rewards.classifier_actors import ClassifierInput
from rollout.rewards.exchanges import Exchange, LiteralChat
from rollout.rewards.model_reward import ModelReward
from rollout.rewards.reward_models import RewardModels
from rollout.weights.files import find_model, weight_files

Encoded = tuple[ClassifierInput, bool]
"""With whether it was cut."""
FORMS = {
    "chat": "the chat in its own template",
    "pair": "prompt and reply as a pair",
    "reply": "the reply alone",
}
FEWEST_TOKENS = 8  # room for a pair's special tokens, and some text


class ClassifierReward(ModelReward[Encoded]):
    name = "classifier"

    def __init__(self, config: ClassifierConfig) -> None:
        assert config.path is not None
        folder = find_model(config.path, weights=False)
        model = _read_config(folder)
        self._tokenizer = tokenizer = _load_tokenizer(folder, config.path)
        self._overlong = config.overlong
        tokenizer.truncation_side = "left" if config.overlong == "cut_start" else "right"
        self._form = config.input
        if self._form == "auto":
            self._form = "chat" if tokenizer.chat_template else "pair"
        if self._form == "chat" and not tokenizer.chat_template:
            raise RolloutError(f"{config.path} has no chat template. Set classifier.input=pair or reply.")
        self._chat = LiteralChat(tokenizer)

        text_config = model.get_text_config()
        positions = getattr(text_config, "max_position_embeddings", None) or -1
        positions = positions if positions > 0 else sys.maxsize  # some have only relative positions
        self._limit = int(min(positions, tokenizer.model_max_length))
        if config.max_model_len is not None:
            longest = positions if positions == sys.maxsize else longest_context(text_config)
            require_integer("classifier.max_model_len", config.max_model_len, FEWEST_TOKENS, longest)
            self._limit = config.max_model_len

        self._label = _label_index(config.label, model.id2label)
        has_classes = model.num_labels > 1 and model.problem_type != "regression"
        self._output = config.output
        if self._output == "auto":
            self._output = "probability" if has_classes else "logit"
        self._labels_compete = has_classes and model.problem_type != "multi_label_classification"
        label = f" of {model.id2label[self._label]}" if model.num_labels > 1 else ""
        self.note = (
            f"The classifier {config.path} reads {FORMS[self._form]}, and gives the {self._output}{label}"
        )
        weight_files(find_model(config.path, weights=True))

    def size_of(self, exchange: Exchange) -> int:
        return 0 if self._form == "reply" else len(exchange.prompt)

    def encode(self, exchange: Exchange) -> Encoded:
        whole = self._tokenize(exchange)
        if len(whole.token_ids) <= self._limit:
            return whole, False
        if self._overlong == "fail":
            raise RolloutError(
                f"its {len(whole.token_ids)} tokens are past the limit of {self._limit} "
                "(see classifier.overlong)"
            )
        if self._form == "chat":
            kept = slice(-self._limit, None) if self._overlong == "cut_start" else slice(self._limit)
            return ClassifierInput(whole.token_ids[kept]), True
        return self._tokenize(exchange, truncation=True, max_length=self._limit), True

    def run(self, models: RewardModels, inputs: list[Encoded]) -> list[Verdict]:
        logits = iter(models.classify([item for item, _ in inputs if item.token_ids]))
        empty = Verdict(failure="got no tokens to read")
        return [self._verdict(next(logits), was_cut) if item.token_ids else empty for item, was_cut in inputs]

    def _tokenize(self, exchange: Exchange, **options: Any) -> ClassifierInput:
        if self._form == "chat":
            return ClassifierInput(tuple(self._chat.encode(exchange.messages)))
        # As a batch, or an empty reply would be taken for no second text.
        texts = [[exchange.prompt], [exchange.reply]] if self._form == "pair" else [[exchange.reply]]
        encoded = self._tokenizer(*texts, split_special_tokens=True, verbose=False, **options)
        types = tuple(encoded["token_type_ids"][0]) if "token_type_ids" in encoded else None
        return ClassifierInput(tuple(encoded["input_ids"][0]), types)

    def _verdict(self, logits: list[float], was_cut: bool) -> Verdict:
        if not all(map(math.isfinite, logits)):
            return Verdict(failure="gave logits that are not finite (see classifier.dtype)")
        values = torch.tensor(logits, dtype=torch.float64)
        if self._output == "probability":
            values = values.softmax(0) if self._labels_compete else values.sigmoid()
        details = {} if self._overlong == "fail" else {"cut_fraction": float(was_cut)}
        return Verdict(values[self._label].item(), None, details)


def _read_config(folder: Path) -> Any:
    from transformers import AutoConfig  # slow to import

    stored = read_json(folder / "config.json")
    classes = stored.get("architectures") or []
    if not any(str(name).endswith("ForSequenceClassification") for name in classes):
        raise RolloutError(
            f"classifier.path needs a sequence classifier, and {folder} holds {classes}. "
            "For a model that writes its verdict, use reward=judge."
        )
    if "AutoModelForSequenceClassification" in (stored.get("auto_map") or {}):
        raise RolloutError(f"The classifier in {folder} needs code of its own, which is never run.")
    if stored.get("quantization_config"):
        raise RolloutError(f"The classifier in {folder} is quantized. Use its unquantized weights.")
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validation errors have no common base
        raise RolloutError(f"{folder / 'config.json'} is not a valid config: {error}") from None


def _load_tokenizer(folder: Path, path: str) -> Any:
    from transformers import AutoTokenizer

    if (tokenizer := load_tokenizer(folder)) is not None:
        return tokenizer
    try:  # an encoder may have only a vocab.txt or an spm.model
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise RolloutError(f"Cannot load the tokenizer of the classifier {path}: {error}") from None
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # it makes one up without files
        raise RolloutError(f"The classifier {path} has no tokenizer. Add its files.")
    return tokenizer


def _label_index(label: str | None, names: dict[int, str]) -> int:
    if label is None and len(names) == 1:
        return 0
    indices = {str(index): index for index in names} | {name: index for index, name in names.items()}
    if label is None or label not in indices:
        raise RolloutError(
            f"Set classifier.label to the one that earns the reward: a name or an index of {names}"
            + ("." if label is None else f", not {label!r}.")
        )
    return indices[label]
