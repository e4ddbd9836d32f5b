"""Turns a stored value into the text that its author meant."""

import json
import math
import re
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from rollout.chat.accents import composed
from rollout.errors import RolloutError

MOST_DIGITS = 100  # beyond this, a number keeps its exponent
_WHOLE_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)\.0+")
# Where a semicolon is the delimiter, a comma is often the decimal mark and a point groups thousands.
_SIGN, _UNIT = r"[-+\u2212]?[$€£]?\s?", r"\s?[^\d\s,.()\[\]{}]*"
_AMBIGUOUS_NUMBER = re.compile(rf"{_SIGN}[1-9]\d{{0,2}}[,.]\d{{3}}{_UNIT}")
_DECIMAL_COMMA_NUMBER = re.compile(
    rf"(?P<sign>{_SIGN})(?P<whole>\d+(?=,)|[1-9]\d{{0,2}}(?:[. \u00a0\u202f]\d{{3}})+)"
    rf"(?:,(?P<fraction>\d+))?(?P<unit>[eE][-+]?\d+|{_UNIT})"
)


class WrittenNumber(float):
    """A float that remembers its text, so that an answer is never rounded."""

    text: str


class RoundedNumber(float):
    """A number with more whole digits than its column's type can hold."""


class AmbiguousNumber(str):
    """A cell such as 1,500, which is refused only if it is used as the answer."""


class NumberCell(str):
    """A cell such as 7.0 or 1,5. Reward functions get it as typed; as an answer it is 7 or 1.5."""

    __slots__ = ()


def table_cell(text: str, delimiter: str) -> str:
    """A CSV file has no types, so a number is known only by its spelling."""
    if "." not in text and delimiter != ";":
        return text
    stripped = text.strip()
    if delimiter == ";":
        if _AMBIGUOUS_NUMBER.fullmatch(stripped):
            return AmbiguousNumber(text)
        if _DECIMAL_COMMA_NUMBER.fullmatch(stripped):
            return NumberCell(text)
    return NumberCell(text) if _WHOLE_NUMBER.fullmatch(stripped) else text


def answer_text(value: Any) -> str | None:
    """None if there is no answer. A list or an object becomes JSON."""
    if type(value) is str:
        return composed(value).strip() or None
    if value is None or (isinstance(value, float | Decimal) and not _is_finite(value)):
        return None
    if isinstance(value, str | bytes | date | time | UUID):
        return _text(value).strip() or None
    try:
        return _json_text(value)
    except RecursionError:
        raise RolloutError("has an answer that is nested too deeply.") from None


def _json_text(value: Any) -> str:
    if isinstance(value, bool) or value is None:
        return json.dumps(value)
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float | Decimal):
        if _is_finite(value):
            return _number_text(value)
        return "null" if math.isnan(value) else json.dumps(float(value))  # NaN is pandas' gap
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_json_text, value))}]"
    if isinstance(value, dict):
        pairs = (f"{_json_text(str(key))}: {_json_text(inner)}" for key, inner in value.items())
        return f"{{{', '.join(pairs)}}}"
    return json.dumps(_text(value), ensure_ascii=False)


def _is_finite(number: float | Decimal) -> bool:
    return isinstance(number, WrittenNumber) or math.isfinite(number)


def _number_text(value: float | Decimal) -> str:
    if isinstance(value, RoundedNumber):
        raise RolloutError(
            f"has an answer near {value:.6g}, whose last digits its column's float type has lost. "
            "Save the answers again from their source, as text or integers."
        )
    try:
        number = Decimal(value.text if isinstance(value, WrittenNumber) else str(value))
    except ArithmeticError:
        raise RolloutError("has an answer whose exponent is out of range. Save it as text.") from None
    if abs(number.adjusted()) > MOST_DIGITS:
        return str(number)
    return _without_trailing_zeros(f"{number:f}")  # a column with one gap or fraction turns 18 into 18.0


def _without_trailing_zeros(number: str) -> str:
    return number.rstrip("0").removesuffix(".") if "." in number else number


def _text(value: Any) -> str:
    if isinstance(value, AmbiguousNumber):
        raise RolloutError(
            f"has the answer {value}, which in a file with semicolons may be thousands or a decimal. "
            "Save the file with commas, and numbers without grouping."
        )
    if isinstance(value, NumberCell):
        return _cell_number_text(value.strip())
    if isinstance(value, str):
        return composed(value)
    if isinstance(value, bytes):
        try:
            return _text(value.decode())
        except UnicodeDecodeError:
            raise RolloutError("has an answer of bytes that are not UTF-8. Save it as text.") from None
    if isinstance(value, datetime) and value.time() == time.min and not value.utcoffset():
        return str(value.date())  # pandas and Spark store a date as its midnight
    if isinstance(value, date | time | UUID):
        return str(value)
    raise RolloutError(
        f"has the answer {value}, a {type(value).__name__}, which has no one spelling. Save it as text."
    )


def _cell_number_text(cell: str) -> str:
    unit = ""
    if not _WHOLE_NUMBER.fullmatch(cell) and (number := _DECIMAL_COMMA_NUMBER.fullmatch(cell)):
        whole = re.sub(r"\D", "", number["whole"])
        cell, unit = f"{number['sign']}{whole}.{number['fraction'] or 0}", number["unit"]
    return _without_trailing_zeros(cell) + unit
