"""Turns prompts into token ids, and token ids into text."""

import array
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from rollout.engine.continuation import Continuation, TokenIds
from rollout.engine.tokenizer_files import load_with_adapter, processors_template
from rollout.engine.turn_ends import find_turn_ends
from rollout.engine.vocabulary import Vocabulary
from rollout.errors import PromptTooLong, RolloutError
from rollout.images.marks import IMAGE_MARK, as_parts, filled, split_messages
from rollout.images.stored import StoredImage
from rollout.models.registry import read_json
from rollout.models.rotary import longest_context
from rollout.models.vision.families import placeholder_ids_of
from rollout.models.vision.processor import ImageProcessor
from rollout.types import AnyPrompt, PlainPrompt, Prompt, stored_images

if TYPE_CHECKING:
    from rollout.engine.grammars import Grammars

MOST_CHARACTERS_PER_TOKEN = 32  # averaged over a whole context
CHARACTERS_PER_PIECE = 2**15
_ASKS_THE_TIME = re.compile(r"""\bstrftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")


class EncodedPrompt(NamedTuple):
    token_ids: np.ndarray
    images: tuple[StoredImage, ...] = ()

    def key(self) -> bytes:
        """Equal for prompts that the model cannot tell apart."""
        return self.token_ids.tobytes() + "".join(image.digest for image in self.images).encode()


class TextCodec:
    _folder: Path | None = None
    image_options: Mapping[str, Any] | None = None
    _has_vision = _takes_only_parts = False

    def __init__(
        self,
        folder: Path,
        config: Any,
        most_tokens: int | None = None,
        adapter: Path | None = None,
        image_options: Mapping[str, Any] | None = None,
    ) -> None:
        """With `most_tokens`, a text that is far longer is refused before all of it is tokenized.

        The tokenizer, chat template and generation config in `adapter` win over those in `folder`.
        """
        self._most_tokens = most_tokens
        self._most_characters = longest_context(config) * MOST_CHARACTERS_PER_TOKEN
        eos_folder = adapter if adapter and (adapter / "generation_config.json").is_file() else folder
        self.tokenizer = tokenizer = load_with_adapter(folder, adapter)
        self._folder, self.image_options = folder, image_options
        self._has_vision = bool(placeholder_ids_of(config))
        if self._has_vision and tokenizer is not None:
            self._settle_template(folder)
        self._set_tokenizer(tokenizer, config.vocab_size, eos_ids_of(eos_folder, config))

    @classmethod
    def of_tokenizer(cls, tokenizer: Any) -> "TextCodec":
        """With no model, and so no limit to a text's length."""
        codec = cls.__new__(cls)
        codec._most_tokens, codec._most_characters = None, sys.maxsize
        codec._set_tokenizer(tokenizer, max(tokenizer.get_vocab().values()) + 1, frozenset())
        return codec

    def _set_tokenizer(self, tokenizer: Any, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.vocab_limit = self.vocab_size
        """Ids from here on only pad the embedding table; they have no text and are never drawn."""
        self.eos_ids = eos_ids
        self.turn_ends: list[str] = []
        """The marks with which the chat template ends the model's turn. Those that are tokens are EOS too."""
        self.turn_end_pattern = re.compile("(?!)")
        """Finds those, and any other EOS."""
        if self.tokenizer is not None:
            self.vocab_limit = min(self.vocab_size, max(self.tokenizer.get_vocab().values()) + 1)
            self.eos_ids |= {self.tokenizer.eos_token_id} - {None}
            self._add_turn_ends()
            self.vocabulary = Vocabulary(self.tokenizer, self.turn_ends)

    def _settle_template(self, folder: Path) -> None:
        """Older models have a template for images beside the tokenizer's, and some take no plain text."""

        def shows(content: str) -> bool:
            shown, empty = (
                self.try_render([{"role": "user", "content": text}], {}) for text in (content, "")
            )
            return bool(shown) and shown != empty and "'type'" not in shown

        if not shows(IMAGE_MARK):
            self.tokenizer.chat_template = processors_template(folder) or self.tokenizer.chat_template
        self._takes_only_parts = not shows("probe")

    def _add_turn_ends(self) -> None:
        def render(messages: Sequence[Any], starts_reply: bool) -> str:
            return self.try_render(messages, {"add_generation_prompt": starts_reply})

        named = sorted(token for token in self.eos_ids if token in range(self.vocab_limit))
        known = [text for text in self.tokenizer.convert_ids_to_tokens(named) if text]
        added, source = self.tokenizer.added_tokens_decoder.values(), self.template_source
        specials = [token.content for token in added if token.special and token.content in source]
        found = find_turn_ends(render, specials + known, known)
        self.turn_ends = [end for end in found if end in known or end != self.tokenizer.bos_token]
        self.eos_ids |= {token for token in map(self.token_id, self.turn_ends) if token is not None}
        self.turn_end_pattern = re.compile("|".join(map(re.escape, self.turn_ends + known)) or "(?!)")

    @property
    def template_source(self) -> str:
        """The Jinja of all the model's chat templates. Empty if it has none."""
        templates = self.tokenizer.chat_template if self.tokenizer is not None else None
        return "\n".join(templates.values()) if isinstance(templates, dict) else templates or ""

    @cached_property
    def grammars(self) -> "Grammars":
        from rollout.engine.grammars import Grammars  # slow to import

        return Grammars(self._require_tokenizer("Structured output"), self.eos_ids)

    @cached_property
    def image_processor(self) -> ImageProcessor:
        """It refuses a model that takes no images."""
        if self._folder is None:
            raise RolloutError("Images need the model's processor, and only its tokenizer was given.")
        return ImageProcessor(self._folder, self.image_options)

    def token_id(self, spelling: str) -> int | None:
        """None unless the vocabulary has it as one token."""
        token = self.tokenizer.convert_tokens_to_ids(spelling)
        if token is None or self.tokenizer.convert_ids_to_tokens(token) != spelling:  # such as <unk>
            return None
        return token

    def encode_with_images(self, prompt: AnyPrompt) -> EncodedPrompt:
        given: Any
        given, images = (prompt.text, prompt.images) if isinstance(prompt, Prompt) else (prompt, ())
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            given, sources = split_messages(given)
            if images := stored_images(filled(sources, images)):
                [text] = self.with_placeholders([self.render(given, {})], images)
                return EncodedPrompt(self.encode_rendered(text), images)
        if not images:
            return EncodedPrompt(self.encode(given))
        if isinstance(given, str):
            return EncodedPrompt(self.encode(self.with_placeholders([given], images)[0]), tuple(images))
        return EncodedPrompt(
            self.image_processor.with_placeholders(self.encode(given), images), tuple(images)
        )

    def with_placeholders(self, texts: Sequence[str], images: Sequence[StoredImage]) -> list[str]:
        """In the pieces of a templated text, each image's marker becomes the text of all its tokens."""
        if not images:
            return list(texts)
        processor, tokenizer = self.image_processor, self._require_tokenizer("A text prompt")
        marker = tokenizer.convert_ids_to_tokens(processor.marker_id)
        if (count := sum(text.count(marker) for text in texts)) != len(images):
            raise RolloutError(
                f"The prompt has {len(images)} images, and its text has the model's marker for one, "
                f"{marker}, {count} times."
            )
        expansions = (self.vocabulary.decode(processor.expansion(each).token_ids.tolist()) for each in images)
        return [re.sub(re.escape(marker), lambda _: next(expansions), text) for text in texts]

    def encode(self, prompt: PlainPrompt, template_options: Mapping[str, Any] | None = None) -> np.ndarray:
        given: Any = prompt.tolist() if isinstance(prompt, np.ndarray | torch.Tensor) else prompt
        _require_prompt(given)
        if isinstance(given, str):
            given = self._tokenize(given, add_special_tokens=self._lacks_bos(given))
        elif isinstance(given[0], Mapping):
            # The template writes its own BOS.
            given = self._tokenize(self.render(given, template_options or {}), add_special_tokens=False)
        try:
            ids = np.frombuffer(array.array("i", given), np.int32)
        except (TypeError, OverflowError):
            ids = None
        if ids is None or len(ids) == 0 or ids.min() < 0 or ids.max() >= self.vocab_size:
            raise RolloutError(f"A prompt needs token ids that are integers from 0 to {self.vocab_size - 1}.")
        return ids

    def encode_rendered(self, text: str) -> np.ndarray:
        """The template has written its own BOS."""
        return self.encode(self._tokenize(text, add_special_tokens=False))

    def decode(self, token_ids: list[int], stop: Sequence[str] = (), prompt_ids: TokenIds = ()) -> str:
        """What the tokens add to the prompt, up to the first stop string. Empty without a tokenizer."""
        return self.continuation(prompt_ids, stop).text(token_ids) if self.tokenizer is not None else ""

    def continuation(
        self, prompt_ids: TokenIds, stop: Sequence[str] = (), keep: Sequence[str] = ()
    ) -> Continuation:
        self._require_tokenizer("A stop string" if stop else "Text")
        return Continuation(self.vocabulary, prompt_ids, stop, keep)

    def offsets_in(self, prompt: str) -> list[int]:
        """The character of a text prompt in which each of its tokens begins."""
        encoded = self.tokenizer(
            prompt, add_special_tokens=self._lacks_bos(prompt), return_offsets_mapping=True, verbose=False
        )
        offsets, reached = [], 0
        for start, end in encoded["offset_mapping"]:
            # Some tokenizers leave a token's leading space out of its span, and an added token has none.
            offsets.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return offsets

    def _lacks_bos(self, prompt: str) -> bool:
        bos = self._require_tokenizer("A text prompt").bos_token
        return not (bos and prompt.startswith(bos))

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RolloutError(f"The prompt is not valid Unicode at character {error.start}.") from None
        if self._is_far_too_long(text):  # tokenizing it could take minutes
            raise PromptTooLong(
                f"A prompt of {len(text)} characters is far past the context length. Shorten it."
            )
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _is_far_too_long(self, text: str) -> bool:
        if len(text) > self._most_characters:
            return True
        if self._most_tokens is None or len(text) <= max(CHARACTERS_PER_PIECE, self._most_tokens):
            return False
        count = 0
        for start in range(0, len(text), CHARACTERS_PER_PIECE):
            count += len(self.tokenizer.encode(text[start : start + CHARACTERS_PER_PIECE], verbose=False))
            if count > 2 * self._most_tokens:  # with a margin, since each cut adds a few tokens
                return True
        return False

    def render(self, messages: Sequence[Any], options: Mapping[str, Any]) -> str:
        tokenizer = self._require_tokenizer("A chat prompt")
        if not tokenizer.chat_template:
            raise RolloutError("This model has no chat template. Give the prompt as text or token ids.")
        for message in messages:
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise RolloutError(f"A chat message needs a role and content, unlike {message!r}.")
            if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
                raise RolloutError(
                    f"A chat message's content must be text, unlike {message.get('content')!r}."
                )
        if self._has_vision:
            messages = [self._with_parts(message) for message in messages]
        try:
            return tokenizer.apply_chat_template(
                list(messages), tokenize=False, **{"add_generation_prompt": True, **options}
            )
        except Exception as error:  # a template can raise anything
            raise RolloutError(f"The model's chat template refused these messages: {error}") from error

    def _with_parts(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        content = message.get("content")
        if isinstance(content, str) and (self._takes_only_parts or IMAGE_MARK in content):
            return {**message, "content": as_parts(content)}
        return message

    def try_render(self, messages: Sequence[Any], options: Mapping[str, Any]) -> str:
        """For probes: empty if there is no template, or it refuses them."""
        try:
            return self.render(messages, options)
        except RolloutError:
            return ""

    def pin_time(self, moment: datetime) -> None:
        """A template that prints the date, as Llama 3.2's does, prints this one from now on."""

        def pinned(template: str) -> str:
            # Written into the text, since transformers lets no function of ours into a template.
            return _ASKS_THE_TIME.sub(lambda call: f"({moment.strftime(call[1])})", template)

        templates = self.tokenizer.chat_template
        if isinstance(templates, dict):
            self.tokenizer.chat_template = {name: pinned(template) for name, template in templates.items()}
        elif templates:
            self.tokenizer.chat_template = pinned(templates)

    def _require_tokenizer(self, need: str) -> Any:
        if self.tokenizer is None:
            raise RolloutError(f"{need} needs a tokenizer, and the model's folder has none. Use token ids.")
        return self.tokenizer


def eos_ids_of(folder: Path, config: Any) -> frozenset[int]:
    """Those that the model's configs name. Its tokenizer may name one more."""
    eos = config.eos_token_id
    if (folder / "generation_config.json").is_file():
        eos = read_json(folder / "generation_config.json").get("eos_token_id", eos)
    return frozenset(eos if isinstance(eos, list) else [eos]) - {None}


def _require_prompt(given: Any) -> None:
    if isinstance(given, Mapping):
        raise RolloutError(
            f"A prompt is text, chat messages or token ids, not a {type(given).__name__}. A chat is a list "
            "of messages, even of one, and a tokenizer's output has the ids under 'input_ids'."
        )
    if not isinstance(given, Sequence) or isinstance(given, bytes | bytearray | memoryview):
        raise RolloutError(f"A prompt is text, chat messages or token ids, not a {type(given).__name__}.")
    if len(given) == 0:
        raise RolloutError("The prompt is empty. Give at least one token.")
    if not isinstance(given, str) and isinstance(given[0], bool | Sequence):
        raise RolloutError(
            f"A prompt is one text, or one list of chat messages or of token ids that are integers, not a "
            f"list of {type(given[0]).__name__}. Give each prompt on its own."
        )
