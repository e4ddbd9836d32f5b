"""What each token stands for in bytes, which a tokenizer's decoder hides where tokens split a character."""

import codecs
import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Vocabulary:
    def __init__(self, tokenizer: Any, turn_ends: Sequence[str] = ()) -> None:
        """The `turn_ends` count as special, so that they are no part of a reply's text."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode  # slow to import

        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.specials: dict[int, str] = {
            token: entry.content
            for token, entry in added.items()
            if entry.special or entry.content in turn_ends
        }
        self._fallback_bytes: dict[int, int] = {}
        if tokenizer.convert_tokens_to_string(["<0x41>"]) == "A":  # SentencePiece's byte fallback
            ids = tokenizer.get_vocab()
            pieces = {f"<0x{byte:02X}>": byte for byte in range(256)}
            self._fallback_bytes = {ids[piece]: byte for piece, byte in pieces.items() if piece in ids}
        self._byte_of_symbol: dict[str, int] = {}
        if tokenizer.convert_tokens_to_string(["aĠa"]) == "a a":  # byte-level BPE
            self._byte_of_symbol = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
        self._spellings: dict[int, bytes] = {}
        self._special_spellings = frozenset(self.specials.items())

    def decode(self, token_ids: Sequence[int]) -> str:
        # The clean-up would delete spaces that the model wrote.
        return self._tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False)

    def bytes_of(self, token: int) -> bytes:
        """As in the middle of a text. Empty for an id that only pads the embedding table."""
        if token not in self._spellings:
            self._spellings[token] = self._find_bytes(token)
        return self._spellings[token]

    def is_fallback(self, token: int) -> bool:
        return token in self._fallback_bytes

    def specials_in(self, texts: tuple[str, ...]) -> frozenset[int]:
        """The special tokens that these texts hold, or are the beginning of."""
        return _specials_in(self._special_spellings, texts) if texts else frozenset()

    def starts_afresh(self, token: int) -> bool:
        """True if the text from this token on does not depend on the bytes before it."""
        return not self.is_fallback(token) and not 0x80 <= self.bytes_of(token)[0] < 0xC0

    def distances_from_end(self, token_ids: Sequence[int]) -> list[int]:
        """For each token, the characters from the one in which it begins to the end of the decoded text.

        From the end, since a decoder may drop a space at the start.
        """
        decoder, length = Utf8Decoder("replace"), 0
        starts = []
        for spelling in self._as_decoded(token_ids):
            length += len(decoder.decode(spelling[:1]))
            is_within_character = bool(decoder.getstate()[0])
            starts.append(length if is_within_character or not spelling else length - 1)
            length += len(decoder.decode(spelling[1:]))
        length += len(decoder.decode(b"", final=True))
        return [length - start for start in starts]

    def _as_decoded(self, token_ids: Sequence[int]) -> list[bytes]:
        """Byte fallback replaces every byte of a run that is not valid UTF-8, the sound ones too."""
        spellings: list[bytes] = []
        for is_fallback, tokens in itertools.groupby(token_ids, self.is_fallback):
            run = [self.bytes_of(token) for token in tokens]
            spellings += [b"?"] * len(run) if is_fallback and as_text(b"".join(run)) is None else run
        return spellings

    def _find_bytes(self, token: int) -> bytes:
        if self.is_fallback(token):
            return bytes([self._fallback_bytes[token]])
        piece = self._tokenizer.convert_ids_to_tokens(token) or ""
        if set(piece) <= self._byte_of_symbol.keys():
            return bytes(self._byte_of_symbol[symbol] for symbol in piece)
        # The second of two keeps the space that the first may lose.
        return self.decode([token, token]).removeprefix(self.decode([token])).encode()


@lru_cache(maxsize=16)  # every sample of a batch asks the same
def _specials_in(specials: frozenset[tuple[int, str]], texts: tuple[str, ...]) -> frozenset[int]:
    return frozenset(
        token
        for token, spelling in specials
        if spelling.startswith(texts) or any(spelling in text for text in texts)
    )


def as_text(spelling: bytes) -> str | None:
    """None unless the bytes are whole characters."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return None
