"""The built-in tool. It parses the model's text and does the arithmetic itself, so no text is ever run."""

import ast
import operator
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

MOST_CHARACTERS = 1000
MOST_BITS = 4096
OPERATIONS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and brackets, such as (2 + 3) * 4.
    """
    text = str(expression).strip().replace("^", "**")
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"the expression may have at most {MOST_CHARACTERS} characters")
    value = _value_of(ast.parse(text, mode="eval").body)
    return str(value) if value.denominator == 1 else f"{Decimal(value.numerator) / value.denominator:.12g}"


def _value_of(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            value = Fraction(repr(number))
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in OPERATIONS:
            value = OPERATIONS[type(sign)](_value_of(operand))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in OPERATIONS:
            first, second = _value_of(left), _value_of(right)
            if isinstance(sign, ast.Pow) and _bits(first) * abs(second) > 2 * MOST_BITS:
                raise ValueError("the result is too large")
            result = OPERATIONS[type(sign)](first, second)
            if isinstance(result, complex):
                raise ValueError("the result is not a real number")
            value = Fraction(result)
        case _:
            raise ValueError("only numbers, brackets and + - * / // % ** are allowed")
    if _bits(value) > MOST_BITS:
        raise ValueError("the result is too large")
    return value


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
