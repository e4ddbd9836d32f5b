"""Structured output on the host: which tokens a grammar allows each sample next. llguidance works it out."""

import logging
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from rollout.errors import RolloutError
from rollout.grammar.check import refusal, summary

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

CACHED_GRAMMARS = 256
LIMITS = LLParserLimits(verbose_errors=False)


class Grammars:
    """Compiles them for one tokenizer."""

    def __init__(self, tokenizer: Any, eos_ids: frozenset[int]) -> None:
        ends = sorted(token for token in eos_ids if token in range(len(tokenizer)))
        if not ends:
            raise RolloutError("Structured output needs an EOS token to end with, and this model has none.")
        try:
            own = from_tokenizer(tokenizer, eos_token=ends)
        except ValueError as error:
            raise RolloutError(f"Structured output cannot use this model's tokenizer: {error}.") from None
        added = tokenizer.added_tokens_decoder.items()
        self.specials = {each.content: token for token, each in added if own.is_special_token(token)}
        """A grammar must name these by their ids, as no text of it matches them."""
        self.compile = lru_cache(CACHED_GRAMMARS)(partial(CompiledGrammar, own))


class CompiledGrammar:
    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        source = LLMatcher.grammar_from_lark(grammar)
        self.compile = partial(LLMatcher, tokenizer, source, log_level=0, limits=LIMITS)
        self.start = self.compile()
        self.start.compute_bitmask()
        if self.start.is_error():
            raise refusal(self.start.get_error().replace("NoExtensionBias", "no text matches it"))

    def new_matcher(self) -> "Matcher":
        return Matcher(self)


class Matcher:
    """One sample's place in its grammar. It follows the recorded tokens, so it outlives a preemption."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar
        self._token_ids: list[int] = []
        self._problem = ""
        self._state: LLMatcher | None = None  # made when the sample first runs, as far more may be waiting
        self._shared: LLMatcher | None = None

    def allowed_tokens(self) -> bytes:
        """A bit for each token id, the lowest first. After an error, the next `advance` fails."""
        mask, self._problem = self._attempt(LLMatcher.compute_bitmask)
        return mask

    def go_on_from(self, token_ids: list[int]) -> None:
        if token_ids and self._consume(token_ids):
            raise RolloutError("A begun sample's tokens do not follow the request's schema or grammar.")

    def advance(self, token: int) -> bool:
        """False if the grammar has passed one of llguidance's limits, or has come to a dead end."""
        if problem := self._problem or self._consume([token]):
            logger.warning("A sample ends with an error in its grammar: %s.", summary(problem))
        return not problem

    def _consume(self, token_ids: list[int]) -> str:
        _, problem = self._attempt(lambda state: all(map(state.consume_token, token_ids)))
        self._token_ids += token_ids
        return problem

    def _attempt(self, action: Callable[[LLMatcher], Result]) -> tuple[Result, str]:
        """Also returns the error, if any.

        A grammar's matchers share one lexer, which grows with use and fails them all once it is full. So
        such an error counts only if the sample meets it with a lexer of its own.
        """
        if self._state is None:
            self._shared, self._state = self._grammar.start, self._grammar.start.deep_copy()
        result = action(self._state)
        if self._shared is not None and self._state.get_error().startswith("lexer error"):
            if self._grammar.start is self._shared:
                self._grammar.start = self._grammar.compile()
            self._shared, self._state = None, self._grammar.compile()
            self._state.consume_tokens(self._token_ids)
            result = action(self._state)
        return result, self._state.get_error()
