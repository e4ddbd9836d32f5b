"""The text that tokens add to a prompt: whole, watched for stop strings, or as a stream."""

from collections.abc import Iterable, Sequence

import numpy as np

from rollout.engine.vocabulary import Utf8Decoder, Vocabulary

TokenIds = Sequence[int] | np.ndarray
LONGEST_CHARACTER = 4  # in bytes


class Continuation:
    """The prompt's text plus this text is what the tokenizer decodes from all their tokens together.

    Special tokens are left out, apart from those spelled as in `keep`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt_ids: TokenIds = (),
        stop: Sequence[str] = (),
        keep: Sequence[str] = (),
    ) -> None:
        self.vocabulary = vocabulary
        self.stop = tuple(stop)
        kept, named = vocabulary.specials_in(tuple(keep)), vocabulary.specials_in(self.stop)
        self.only_for_stops = named - kept
        """Special tokens that are decoded so that a stop string can match them, and then taken out."""
        self._decoded_specials = kept | named
        self._only_kept = [vocabulary.specials[token] for token in kept - named]
        self.context = self.context_of(prompt_ids)
        # U+FFFD also stands for broken bytes, so a search for its own would miss it.
        self.stop_bytes = [b"" if "\ufffd" in text else text.encode(errors="replace") for text in stop]
        self.longest_stop = max(map(len, stop), default=0)

    def text(self, token_ids: Sequence[int]) -> str:
        """Up to the first stop string."""
        specials, shown = self.vocabulary.specials, self._decoded_specials
        # Not `decoded`, whose call for each token would slow the step loop.
        decoded = [token for token in token_ids if token not in specials or token in shown]
        return self.finished(self.added(self.context, decoded))

    def finished(self, text: str) -> str:
        searched = text
        for spelling in self._only_kept:  # the engine leaves these out, so it did not stop inside one
            searched = searched.replace(spelling, "\0" * len(spelling))
        found = [index for index in map(searched.find, self.stop) if index >= 0]
        return self.without_specials(text[: min(found, default=None)])

    def without_specials(self, text: str) -> str:
        for token in self.only_for_stops:
            text = text.replace(self.vocabulary.specials[token], "")
        return text

    def is_decoded(self, token: int) -> bool:
        if token in self.vocabulary.specials:
            return token in self._decoded_specials
        return bool(self.vocabulary.bytes_of(token))

    def decoded(self, token_ids: Iterable[int]) -> list[int]:
        return list(filter(self.is_decoded, token_ids))

    def context_of(self, token_ids: TokenIds) -> list[int]:
        """The last of these tokens, as many as can bear on the text of later ones."""
        context = []
        for token in map(int, reversed(token_ids)):
            if self.is_decoded(token):
                context.append(token)
                if self.vocabulary.starts_afresh(token):
                    break
        return context[::-1]

    def added(self, context: list[int], token_ids: list[int]) -> str:
        before, whole = self.vocabulary.decode(context), self.vocabulary.decode(context + token_ids)
        if whole.startswith(before):
            return whole[len(before) :]
        # The tokens completed or spoiled the context's last character.
        return whole[-self.vocabulary.distances_from_end(context + token_ids)[len(context)] :]


class StopWatcher:
    """Called with each new token, and true once a stop string has appeared."""

    def __init__(self, continuation: Continuation, earlier: Sequence[int] = ()) -> None:
        self._continuation = continuation
        self._token_ids = continuation.decoded(earlier)
        self._window = LONGEST_CHARACTER * (continuation.longest_stop + 1)  # a token is at least a byte
        recent = (continuation.context + self._token_ids)[-self._window :]
        self._tail = b"".join(map(continuation.vocabulary.bytes_of, recent))

    def __call__(self, token: int) -> bool:
        continuation = self._continuation
        if not continuation.is_decoded(token):
            return False
        self._token_ids.append(token)
        self._tail = self._tail[-self._window :] + continuation.vocabulary.bytes_of(token)
        # This runs in the step loop, so the tokenizer only confirms what a search of the bytes has found.
        if not any(stop in self._tail for stop in continuation.stop_bytes):
            return False
        context = continuation.context_of(continuation.context + self._token_ids[: -self._window])
        text = continuation.added(context, self._token_ids[-self._window :])
        return any(stop in text for stop in continuation.stop)


class TextStream:
    """Gives a continuation's text as it grows, and holds back all that a later token could change."""

    def __init__(self, continuation: Continuation, with_offsets: bool = False) -> None:
        self.offsets: list[int] = []
        """If asked for, the character in which each settled token begins. It may lie in a stop string."""
        self._continuation = continuation
        self._with_offsets = with_offsets
        self._context = continuation.context
        self._unsettled: list[int] = []
        self._text = ""
        self._released = 0
        self._taken_out = 0
        self._utf8 = Utf8Decoder("replace")
        self._utf8.decode(b"".join(map(continuation.vocabulary.bytes_of, self._context[-LONGEST_CHARACTER:])))

    def add(self, token_ids: Sequence[int]) -> str:
        """All the text so far that is sure to stay."""
        continuation, vocabulary = self._continuation, self._continuation.vocabulary
        settled = 0
        for token in token_ids:
            self._unsettled.append(token)
            if continuation.is_decoded(token):
                self._utf8.decode(vocabulary.bytes_of(token))
                # One bad byte would change the whole run of fallback bytes before it.
                if not self._utf8.getstate()[0] and not vocabulary.is_fallback(token):
                    settled = len(self._unsettled)
        self._settle(settled)
        self._released = max(self._released, len(self._text) - continuation.longest_stop)
        while rest := self._text[self._released :]:
            if any(stop.startswith(rest) for stop in continuation.stop):
                break
            self._released += 1
        return continuation.without_specials(self._text[: self._released])

    def finish(self, token_ids: Sequence[int]) -> str:
        """The whole text, given the last tokens."""
        self._unsettled += token_ids
        self._settle(len(self._unsettled))
        return self._continuation.finished(self._text)

    def _settle(self, count: int) -> None:
        if count == 0:
            return
        continuation = self._continuation
        token_ids, self._unsettled = self._unsettled[:count], self._unsettled[count:]
        decoded = continuation.decoded(token_ids)
        start = len(self._text)
        self._text += continuation.added(self._context, decoded)
        if self._with_offsets:
            distances = continuation.vocabulary.distances_from_end(self._context + decoded)
            place = len(self._context)
            for token in token_ids:  # one that is left out has the offset of the next
                distance = distances[place] if place < len(distances) else 0
                self.offsets.append(max(start, len(self._text) - distance) - self._taken_out)
                place += continuation.is_decoded(token)
                if token in continuation.only_for_stops:
                    self._taken_out += len(continuation.vocabulary.specials[token])
        self._context = continuation.context_of(self._context + decoded)
