"""Rewards, from 0 to 1, of a response against its example's answer."""

import re
from collections.abc import Callable
from decimal import Decimal

from rollout.errors import RolloutError

Reward = Callable[[str, str], float]
"""(response, answer) -> reward. Raises RolloutError for an answer that it cannot check against."""

# A minus after a digit or a bracket is a subtraction or a range, not a sign.
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212]\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}\b)?"
)
_FINAL_ANSWER = re.compile(r"####|\\boxed\{")


def gsm8k(response: str, answer: str) -> float:
    """1 if the response's final number is the answer: a bare number, or one after GSM8K's ####."""
    expected = answer.rpartition("####")[2].strip().removeprefix("$")
    if not _NUMBER.fullmatch(expected):
        raise RolloutError(
            f"The gsm8k reward needs an answer that is a number, or ends in '#### number': {answer!r}."
        )
    return float(final_number(response) == _value(expected))


def final_number(text: str) -> Decimal | None:
    """The first number after the last #### or \\boxed{, or else the last number of all."""
    text = text.replace("{,}", ",")
    *before, after = _FINAL_ANSWER.split(text)
    numbers = (_NUMBER.findall(after)[:1] if before else []) or _NUMBER.findall(text)
    return _value(numbers[-1]) if numbers else None


def _value(number: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", number).replace("\u2212", "-"))


REWARDS: dict[str, Reward] = {"gsm8k": gsm8k}
