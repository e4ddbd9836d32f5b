"""Structured output on the host: which tokens a grammar allows each sample next. llguidance works it out."""

import logging
import os
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from rollout.errors import RolloutError
from rollout.grammar.check import refusal, summary

logger = logging.getLogger(__name__)

CACHED_GRAMMARS = 64
MOST_THREADS = 8


class Grammars:
    """Compiles them for one tokenizer."""

    def __init__(self, tokenizer: Any, eos_ids: frozenset[int]) -> None:
        ends = sorted(token for token in eos_ids if token in range(len(tokenizer)))
        if not ends:
            raise RolloutError("Structured output needs an EOS token to end with, and this model has none.")
        try:
            self.tokenizer: LLTokenizer = from_tokenizer(tokenizer, eos_token=ends)
        except ValueError as error:
            raise RolloutError(f"Structured output cannot use this model's tokenizer: {error}.") from None
        added = tokenizer.added_tokens_decoder.items()
        self.specials = {
            each.content: token for token, each in added if self.tokenizer.is_special_token(token)
        }
        """A grammar must name these by their ids, as no text of it matches them."""
        self.compile = lru_cache(CACHED_GRAMMARS)(self._compile)

    def new_matcher(self, grammar: str) -> "Matcher":
        return Matcher(self, self.compile(grammar))

    def allowed_tokens(self, matchers: Sequence["Matcher"]) -> np.ndarray:
        """[matchers, bytes], with a bit for each token id, the lowest first."""
        masks = allocate_token_bitmask(len(matchers), self.tokenizer.vocab_size)
        fill_next_token_bitmask_par(
            self._threads, [(one.state, row) for row, one in enumerate(matchers)], masks
        )
        return masks.view(np.uint8)

    @cached_property
    def _threads(self) -> LLExecutor:
        return LLExecutor(min(MOST_THREADS, os.cpu_count() or 1))

    def _compile(self, grammar: str) -> LLMatcher:
        """It is only ever copied, so no sample's fate depends on an earlier one's."""
        limits = LLParserLimits(verbose_errors=False)
        start = LLMatcher(self.tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=limits)
        start.compute_bitmask()
        if start.is_error():
            raise refusal(start.get_error().replace("NoExtensionBias", "no text matches it"))
        return start


class Matcher:
    """One sample's place in its grammar. It follows the recorded tokens, so it outlives a preemption."""

    def __init__(self, grammars: Grammars, start: LLMatcher) -> None:
        self.grammars = grammars
        self._start = start

    @cached_property
    def state(self) -> LLMatcher:
        """Copied when the sample first runs, as far more may be waiting."""
        return self._start.deep_copy()

    def go_on_from(self, token_ids: list[int]) -> None:
        if token_ids and not self.state.consume_tokens(token_ids):
            raise RolloutError("A begun sample's tokens do not follow the request's schema or grammar.")

    def advance(self, token: int) -> bool:
        """False if the grammar has passed one of llguidance's limits, or has come to a dead end."""
        if self.state.consume_token(token) and not self.state.is_error():  # in error, it takes an EOS
            return True
        logger.warning("A sample ends with an error in its grammar: %s.", summary(self.state.get_error()))
        return False
