"""The built-in rewards. Apart from an environment's, each gives a response 1 or 0."""

import logging
import re
from collections.abc import Callable
from decimal import Decimal

from rollout.errors import RolloutError

# A minus after a digit or a bracket is a subtraction or a range, not a sign.
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212]\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}\b)?"
)
_FINAL_NUMBER_MARK = re.compile(r"####|\\boxed\{")
BOX = "\\boxed{"


def gsm8k(response: str, answer: str) -> float:
    """Whether the response's final number is the answer: a bare number, or one after GSM8K's ####."""
    expected = answer.rpartition("####")[2].strip().removeprefix("$")
    if not _NUMBER.fullmatch(expected):
        raise RolloutError(
            f"The gsm8k reward needs an answer that is a number, or ends in '#### number': {answer!r}. "
            "For other answers, set reward=math or reward=exact."
        )
    return float(final_number(response) == _value(expected))


def exact(response: str, answer: str) -> float:
    """Whether the two final answers are the same text, white space aside."""
    return float(final_answer(response).split() == (final_answer(answer) or answer).split())


def math(response: str, answer: str) -> float:
    """Whether math-verify finds the two final answers equivalent."""
    from math_verify import parse, verify

    # Its own time limits would turn a hang into a silent 0, so they are off and the scorer's applies.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    expected = parse(_as_latex(final_answer(answer)), parsing_timeout=None)
    if not expected:
        raise RolloutError(f"math-verify cannot read the answer {answer!r}.")
    response = _without_reasoning(response)
    marked = _marked_answer(response)
    given = parse(response if marked is None else _as_latex(marked), parsing_timeout=None)
    return float(verify(expected, given, timeout_seconds=None))


def well_formed(response: str, pattern: str) -> float:
    return float(re.fullmatch(pattern, response.strip(), re.DOTALL) is not None)


AGAINST_ANSWER: dict[str, Callable[[str, str], float]] = {"gsm8k": gsm8k, "math": math, "exact": exact}
BUILT_IN = (*AGAINST_ANSWER, "format", "environment")
INSTANT = ("gsm8k", "exact", "environment")
"""These take linear time, so they need no process that can be stopped."""


def final_number(text: str) -> Decimal | None:
    """The first number after the last #### or \\boxed{, or else the last number of all."""
    text = text.replace("{,}", ",")
    *before, after = _FINAL_NUMBER_MARK.split(text)
    numbers = (_NUMBER.findall(after)[:1] if before else []) or _NUMBER.findall(text)
    return _value(numbers[-1]) if numbers else None


def final_answer(text: str) -> str:
    text = _without_reasoning(text)
    marked = _marked_answer(text)
    return text if marked is None else marked


def _without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def _marked_answer(text: str) -> str | None:
    """What is in the last \\boxed{} or <answer> tag, or after #### on the last line."""
    if BOX in text:
        inside, depth = text.rpartition(BOX)[2], 1
        for brace in re.finditer(r"\\.|[{}]", inside):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return inside[: brace.start()].strip()
    if "<answer>" in text:
        inside, end, _ = text.rpartition("<answer>")[2].partition("</answer>")
        if end:
            return inside.strip()
    _, mark, after = text.rpartition("\n")[2].rpartition("####")  # higher up, it is a heading
    return after.strip() if mark else None


def _as_latex(text: str) -> str:
    is_delimited = text.count("$") - text.count("\\$") >= 2 or "\\(" in text or "\\[" in text
    return text if is_delimited else f"{BOX}{text.removeprefix('$')}}}"


def _value(number: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", number).replace("\u2212", "-"))
