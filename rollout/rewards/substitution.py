"""Confirms that two formulas agree, by putting numbers in.

math-verify calls some unequal things equal: any two equations without a real root, or two chains of equations
with the same end. So lists, brackets and relations are taken apart here, and only the expressions between
them are left to its parser.
"""

import random
import re
from collections.abc import Callable, Sequence
from typing import Any

from rollout.rewards.numbers import NUMBER, RELATIVE_ROUNDING_ERROR, ROUNDING_ERROR

Parser = Callable[[str], Any]
"""Gives a SymPy expression, or None."""

POINTS, DIGITS = 3, 40
EXACT, DECIMAL = 1e-30, 1e-13  # relative errors; a decimal has only a float's precision
NOISE = 1e-100  # what is left of a sum that cancels

_BRACKET = r"(?P<open>[(\[{]|\\\{|\\langle|\\begin)|(?P<close>[)\]}]|\\\}|\\rangle|\\end)"
_COMMA = "[,;]"
_RELATION = r"[<>]=?|=|\\(?:[lg]eq?|neq?|in)(?![a-z])"
_RELATION_NAMES = {r"\le": "<=", r"\leq": "<=", r"\ge": ">=", r"\geq": ">=", r"\ne": r"\neq", r"\in": "="}
_MIRRORED = {"<": ">", ">": "<", "<=": ">=", ">=": "<="}
_BRACKETED = re.compile(r"([(\[]|\\\{|\\langle)(.*)([)\]]|\\\}|\\rangle)", re.DOTALL)


def agree(given: str, expected: str, parse: Parser) -> bool:
    return _Comparison(parse).same_lists(given, expected)


def as_intervals(formula: str) -> str | None:
    """(0,6) for 0<x<6, and a union for several such inequalities."""
    intervals, variables = [], set()
    for inequality in _split(formula, _COMMA)[0]:
        sides, relations = _chain(inequality)
        if relations[:1] in ([">"], [">="]):
            sides, relations = _mirrored(sides, relations)
        if len(sides) == 2 and _is_variable(sides[0]):
            sides, relations = [r"-\infty", *sides], ["<", *relations]
        elif len(sides) == 2:
            sides, relations = [*sides, r"\infty"], [*relations, "<"]
        if len(sides) != 3 or not _is_variable(sides[1]) or not set(relations) <= {"<", "<="}:
            return None
        opening, closing = "(" if relations[0] == "<" else "[", ")" if relations[1] == "<" else "]"
        intervals.append(f"{opening}{sides[0]}, {sides[2]}{closing}")
        variables.add(sides[1])
    return r" \cup ".join(intervals) if len(variables) == 1 else None


class _Comparison:
    def __init__(self, parse: Parser) -> None:
        self._parse = parse

    def same_lists(self, given: str, expected: str) -> bool:
        ours, theirs = _items(given), _items(expected)
        if len(ours) > 1 and len(theirs) == 1 and self._same_relations(f"({given})", expected):
            return True
        if len(theirs) > 1 and len(ours) == 1 and self._same_relations(given, f"({expected})"):
            return True
        return _same_in_any_order(ours, theirs, self._same_relations)

    def _same_relations(self, given: str, expected: str) -> bool:
        (ours, our_relations), (theirs, relations) = _chain(given), _chain(expected)
        if {*our_relations, *relations} <= {"="} and len(ours) != len(theirs):  # one shows more working
            ends = (-1,) if 1 in (len(ours), len(theirs)) else (0, -1)
            return all(self._same_sides(ours[end], theirs[end]) for end in ends)
        return any(
            between == relations
            and (all(map(self._same_sides, sides, theirs)) or self._is_rearranged(sides, theirs, relations))
            for sides, between in ((ours, our_relations), _mirrored(ours, our_relations))
        )

    def _same_sides(self, given: str, expected: str) -> bool:
        if "".join(given.split()) == "".join(expected.split()):
            return True
        ours, theirs = (_split(side, r"\\cup")[0] for side in (given, expected))
        if len(ours) > 1 or len(theirs) > 1:
            return _same_in_any_order(ours, theirs, self._same_sides)
        (our_brackets, ours), (brackets, theirs) = _entries(given), _entries(expected)
        if our_brackets == brackets == r"\{\}":
            return self.same_lists(given, expected)
        if our_brackets or brackets:
            is_alike = our_brackets == brackets and len(ours) == len(theirs)
            return is_alike and all(map(self._same_relations, ours, theirs))
        return _same_expressions(self._parse(given), self._parse(expected))

    def _is_rearranged(self, given: list[str], expected: list[str], relations: list[str]) -> bool:
        """Whether one relation is a multiple of the other, or is the other solved for a variable."""
        if len(relations) != 1:
            return False
        sides = [self._parse(side) for side in (*given, *expected)]
        if any(side is None for side in sides) or not any(side.free_symbols for side in sides):
            return False
        ratios = []
        for point in range(POINTS):
            values = [_values(side, point) for side in sides]
            if any(len(each) != 1 for each in values):
                return False
            (a,), (b,), (c,), (d,) = values
            if _are_close(a, b, DECIMAL) or _are_close(c, d, DECIMAL):  # an identity says nothing
                return False
            ratios.append(((a - b) / (c - d)).evalf(DIGITS))
        if all(_are_close(ratio, ratios[0], DECIMAL) for ratio in ratios):
            return relations[0] not in _MIRRORED or bool(ratios[0].is_positive)
        return relations == ["="] and (_solves(*sides) or _solves(*sides[2:], *sides[:2]))


def _solves(variable: Any, value: Any, left: Any, right: Any) -> bool:
    if not (variable.is_Symbol and value.free_symbols):
        return False
    solution = {symbol: value for symbol in (left - right).free_symbols if symbol.name == variable.name}
    return _same_expressions(left.xreplace(solution), right.xreplace(solution))


def _same_expressions(given: Any, expected: Any) -> bool:
    from sympy import Float

    if given is None or expected is None or getattr(given, "shape", ()) != getattr(expected, "shape", ()):
        return False
    if given == expected:
        return True
    decimals = given.has(Float) + expected.has(Float)
    is_rounded = decimals == 1 and not (given.free_symbols or expected.free_symbols)
    tolerance = float(RELATIVE_ROUNDING_ERROR) if is_rounded else DECIMAL if decimals else EXACT
    for point in range(POINTS):
        ours, theirs = _values(given, point), _values(expected, point)
        if not ours or len(ours) != len(theirs):
            return False
        for a, b in zip(ours, theirs, strict=True):
            is_too_coarse = is_rounded and not _are_close(a, b, DECIMAL) and abs(a - b) > ROUNDING_ERROR
            if is_too_coarse or not _are_close(a, b, tolerance):
                return False
    return True


def _values(expression: Any, point: int) -> list[Any]:
    """Its value, or those of a matrix's entries. There are none if it has no finite value there."""
    from sympy import Float, ImmutableMatrix, Integral, Limit, Product, Sum
    from sympy.core.function import AppliedUndef

    def number_for(unknown: Any) -> Any:
        return Float(random.Random(f"{point} {unknown}").uniform(0.3, 1.7), 2 * DIGITS)

    try:
        if expression.has(Sum, Product, Integral, Limit) and expression.free_symbols:
            return []  # such as a power series, which can take minutes
        unknowns = expression.atoms(AppliedUndef) | expression.free_symbols
        value = expression.xreplace({unknown: number_for(unknown) for unknown in unknowns}).doit()
        values = [entry.evalf(DIGITS) for entry in (ImmutableMatrix(value) if value.is_Matrix else [value])]
        return values if all(each.is_number and each.is_finite for each in values) else []
    except (ArithmeticError, AttributeError, NotImplementedError, TypeError, ValueError):
        return []  # it is no number or matrix


def _are_close(first: Any, second: Any, tolerance: float) -> bool:
    error, size = (abs(each).evalf(DIGITS) for each in (first - second, second))
    return bool(error.is_Number and size.is_Number and error <= tolerance * size + NOISE)


def _same_in_any_order(
    given: Sequence[str], expected: Sequence[str], same: Callable[[str, str], bool]
) -> bool:
    """Of two lists of one length, each item counts. Otherwise one may have said a value twice."""
    if len(given) != len(expected):
        are_all_given = all(any(same(ours, theirs) for ours in given) for theirs in expected)
        return are_all_given and all(any(same(ours, theirs) for theirs in expected) for ours in given)
    unmatched = list(expected)
    for ours in given:
        match = next((theirs for theirs in unmatched if same(ours, theirs)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return True


def _split(formula: str, separator: str) -> tuple[list[str], list[str]]:
    """The parts between the separators that stand outside all brackets, and those separators."""
    parts, separators, start, depth = [], [], 0, 0
    for token in re.finditer(rf"{_BRACKET}|(?P<separator>{separator})|\\.", formula):
        depth += bool(token["open"]) - bool(token["close"])
        if depth < 0:
            return [formula.strip()], []
        if token["separator"] and depth == 0:
            parts.append(formula[start : token.start()].strip())
            separators.append(token[0])
            start = token.end()
    return [*parts, formula[start:].strip()], separators


def _items(formula: str) -> list[str]:
    """Of a list or a set, with both values of whatever has a plus-or-minus sign."""
    if NUMBER.fullmatch(formula):  # such as 1,200
        return [formula]
    formula = re.sub(r"\A(\w) ?(?:=|\\in) ?\\\{([^|:]*)\\\}\Z", r"\1 = \2", formula)  # x = \{2, 9\}
    brackets, entries = _entries(formula.strip())
    items = []
    for item in entries if brackets == r"\{\}" else _split(formula, _COMMA)[0]:
        signs = [("+", "-"), ("-", "+")] if re.search(r"\\(?:pm|mp)", item) else [("+", "-")]
        items += [item.replace(r"\pm", plus).replace(r"\mp", minus) for plus, minus in signs]
    return [item for item in items if item]


def _entries(side: str) -> tuple[str, list[str]]:
    """The brackets and the entries of a tuple, an interval or a set. No brackets for anything else."""
    found = _BRACKETED.fullmatch(side)
    if not found:
        return "", []
    entries = _split(found[2], _COMMA)[0]
    is_a_set = found[1] == r"\{" and r"\}" not in found[2].partition(r"\{")[0]
    return (found[1] + found[3], entries) if len(entries) > 1 or is_a_set else ("", [])


def _chain(relation: str) -> tuple[list[str], list[str]]:
    sides, relations = _split(relation, _RELATION)
    return sides, [_RELATION_NAMES.get(each, each) for each in relations]


def _mirrored(sides: list[str], relations: list[str]) -> tuple[list[str], list[str]]:
    return sides[::-1], [_MIRRORED.get(each, each) for each in reversed(relations)]


def _is_variable(side: str) -> bool:
    return re.fullmatch(r"[a-df-zA-Z]|\\(?:theta|alpha|beta|lambda)", side) is not None
