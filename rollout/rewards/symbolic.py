"""Compares formulas with math-verify, which is slow and may hang.

Numbers are spelled out for it first. It reads 4e20 as 4 * e * 20, and no percent at all under the release of
antlr4 that Hydra pins.
"""

import logging
import math
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from rollout.rewards.numbers import NUMBER, number_of
from rollout.rewards.substitution import agree, as_intervals

DECIMAL_PLACES, SIGNIFICANT_DIGITS = 6, 15  # math-verify's own, which suit values near 1
_FOREIGN_PARTS = "exponent", "power", "percent", "period", "scale", "whole_before_slash"
_COMMAND = r"\\(?:begin|end|text|math[a-z]++|operatorname)\{[^{}]*+\}|\\[a-zA-Z]++|\\."
_GAMMA = re.compile(r"\\gamma(?![a-z_])")
_NAME = re.compile(
    rf"{_COMMAND}|(?P<letter>[a-zA-Z])(?P<index>_\w|_\{{\w++\}})?"
    r"(?P<primes>'++|\^\{(?>(?: ?\\prime)+)\}|\^\\prime)?"
)


def are_equivalent(given: str, expected: str) -> bool:
    """Both are `notation.plain`."""
    given, expected = _with_safe_names(given, expected)
    if _is_interval(expected):
        given = as_intervals(given) or given
    elif _is_interval(given):
        expected = as_intervals(expected) or expected
    readings = [False] if _has_percent(given) == _has_percent(expected) else [False, True]
    pairs = (
        (_spelled_out(given, at_face_value), _spelled_out(expected, at_face_value))
        for at_face_value in readings
    )
    # Numbers go in first, which spares most wrong answers the slow simplification.
    return any(agree(*pair, _expression) and _verify(*pair) for pair in pairs)


def can_read(formula: str) -> bool:
    return any(not isinstance(reading, str) for reading in _parse(_spelled_out(formula)))


def _verify(given: str, expected: str) -> bool:
    from math_verify import verify

    gold, target = _parse(expected), _parse(given)
    zeros = max(map(_leading_zeros, gold + target), default=0)
    written = [max(map(len, re.findall(r"\.(\d+)", text)), default=0) for text in (given, expected)]
    places = max(DECIMAL_PLACES + zeros, *written) if all(written) else DECIMAL_PLACES + zeros
    # Its own time limits would turn a hang into a silent 0, so they are off and the scorer's applies.
    return verify(gold, target, places, SIGNIFICANT_DIGITS + zeros, timeout_seconds=None)


def _expression(formula: str) -> Any:
    return next((reading for reading in _parse(formula) if not isinstance(reading, str)), None)


def _with_safe_names(*formulas: str) -> list[str]:
    """math-verify takes I for the imaginary unit, R for r, y' for y, and gamma for a function."""
    letters = [set(re.findall(r"[a-zA-Z]", re.sub(_COMMAND, "", formula))) for formula in formulas]
    capitals = {"I"} | {
        letter for used in letters for letter in used if letter.isupper() and letter.lower() in used
    }

    def rename(found: re.Match[str]) -> str:
        letter, primes, index = found["letter"], found["primes"] or "", found["index"] or ""
        if not letter or not (primes or letter in capitals):
            return found[0]
        return f"Q_{{{ord(letter)}{primes.count(chr(39)) + primes.count('prime')}{index.strip('_{}')}}}"

    return [_GAMMA.sub("Q_{0}", _NAME.sub(rename, formula)) for formula in formulas]


def _is_interval(formula: str) -> bool:
    return re.match(r"(?:[a-zA-Z] ?\\in ?)?[(\[].*,.*[)\]]\Z", formula) is not None


@lru_cache(maxsize=256)  # a group's samples share their answer
def _parse(formula: str) -> list[Any]:
    from math_verify import parse

    return parse(f"$${formula}$$", _extraction(), extraction_mode="first_match", parsing_timeout=None)


@cache
def _extraction() -> list[Any]:
    from math_verify import LatexExtractionConfig

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    default = LatexExtractionConfig()
    # Units are gone by now, and it would take the h of 2h for one.
    return [replace(default, normalization_config=replace(default.normalization_config, units=False))]


def _leading_zeros(expression: Any) -> int:
    """Of its smallest constant. math-verify rounds to fixed places, which makes all tiny numbers equal."""
    if isinstance(expression, str):
        return 0
    parts = expression.flat() if hasattr(expression, "flat") else expression.args
    zeros = max(map(_leading_zeros, parts), default=0)
    if getattr(expression, "is_number", False) and not getattr(expression, "is_Add", False):
        with suppress(TypeError, ValueError, ArithmeticError, AttributeError):  # such as infinity
            size = abs(expression.evalf())
            zeros = max(zeros, int(int(1 / size).bit_length() * math.log10(2)) if 0 < size < 1 else 0)
    return zeros


def _has_percent(formula: str) -> bool:
    return any(found["percent"] for found in NUMBER.finditer(formula))


def _spelled_out(formula: str, at_face_value: bool = False) -> str:
    def spell(found: re.Match[str]) -> str:
        is_foreign = any(found[part] for part in _FOREIGN_PARTS) or re.search(r"\d[ ']\d", found[0])
        is_operand = formula[found.start() - 1 : found.start()] in ("^", "_", "/")
        number = number_of(found)
        if number is None or is_operand or not is_foreign:
            return found[0]
        value = number.face if at_face_value else number.value
        sign = "-" if value < 0 else ""
        return f"{sign}\\frac{{{abs(value.numerator)}}}{{{value.denominator}}}"

    formula = re.sub(r"(?<![\\a-zA-Z])pi\b", r"\\pi", formula.replace("**", "^"))
    formula = formula.replace(r"\mathbb{R}", r"(-\infty, \infty)")
    formula = NUMBER.sub(spell, formula).replace("°", r"^\circ").replace("≈", "=")
    return formula.replace(" ", ", ") if re.fullmatch(r"[\d ]+", formula) else formula  # or 3 4 would be 7
