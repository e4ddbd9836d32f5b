"""Runs a short episode before any model loads, to find a class that could never work."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from rollout.data.examples import Example
from rollout.data.prompts import PromptEncoder
from rollout.episodes.first_prompts import first_prompt
from rollout.episodes.instance import Instance
from rollout.episodes.processes import BrokenContract, CallFailed, Host
from rollout.errors import RolloutError

logger = logging.getLogger(__name__)
MOST_ROWS = 3


def try_episode(
    host: Host, examples: Sequence[Example], encoder: PromptEncoder, max_tokens: int, timeout_s: float
) -> None:
    """One row that works is enough: a row that does not costs only its own samples."""
    refusals = []
    for example in examples[:MOST_ROWS]:
        instance = Instance(host, timeout_s)
        try:
            first_prompt(example, instance.reset(example), max_tokens, encoder, host.outline)
            if host.outline.is_environment:
                _try(example, instance.step, example.answer or "0")
            _try(example, instance.final_reward)
            _try(example, instance.close)
            return
        except (CallFailed, RolloutError) as error:
            refusals.append(f"In a trial episode on {example.origin}, {error}.")
            with suppress(CallFailed):
                instance.close()
    raise RolloutError(refusals[0])


def _try(example: Example, hook: Callable[..., object], *arguments: str) -> None:
    """An exception here may be due to the made-up reply, and so is no reason to refuse."""
    try:
        hook(*arguments)
    except BrokenContract:
        raise
    except CallFailed as error:
        logger.warning("In a trial episode on %s, with a made-up reply, %s.", example.origin, error)
