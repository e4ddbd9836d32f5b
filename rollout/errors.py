"""The error types, and helpers for wording refusals."""

import math
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real


class RolloutError(Exception):
    """A refusal. The message names the cause and what to change."""


class PromptTooLong(RolloutError):
    """It does not fit in the context."""


class Stopped(Exception):
    """A signal ended the job."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


@contextmanager
def prefixed_errors(prefix: str) -> Iterator[None]:
    """Says where a refusal comes from, such as a row or a setting."""
    try:
        yield
    except RolloutError as error:
        raise RolloutError(f"{prefix}{error}") from None


def require_integer(name: str, value: object, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise RolloutError(f"{name} must be an integer {_span(low, high)}, not {value!r}.")


def require_number(name: str, value: object, low: float, high: float = math.inf) -> None:
    largest = sys.float_info.max  # an integer can be finite and still too large for a float
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not max(low, -largest) <= value <= min(high, largest):  # type: ignore[operator]
        raise RolloutError(f"{name} must be a number {_span(low, high)}, not {value!r}.")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise RolloutError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")


def list_some(names: Iterable[str], limit: int = 5) -> str:
    everything = list(names)
    rest = f" and {len(everything) - limit} more" if len(everything) > limit else ""
    return ", ".join(everything[:limit]) + rest


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.1f} MiB"


def _span(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"
