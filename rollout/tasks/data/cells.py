"""Turns a stored value into the text that its author meant."""

import json
import math
from decimal import Decimal
from typing import Any

from rollout.errors import RolloutError
from rollout.tasks.data.formats import AmbiguousNumber, WrittenNumber

MOST_DIGITS = 100  # beyond this, a number keeps its exponent


def answer_text(value: Any) -> str | None:
    if isinstance(value, AmbiguousNumber):
        raise RolloutError(
            f"has the answer {value}, which in a file with semicolons may be thousands or a decimal. "
            "Save the file with commas, and numbers without grouping."
        )
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if isinstance(value, str):
        return value.strip() or None
    if isinstance(value, float | Decimal):  # a column with one gap or fraction turns 18 into 18.0
        number = Decimal(value.text if isinstance(value, WrittenNumber) else str(value))
        if abs(number.adjusted()) > MOST_DIGITS:
            return str(number)
        text = f"{number:f}"
        return text.rstrip("0").removesuffix(".") if "." in text else text
    return json.dumps(value, ensure_ascii=False, default=str)
