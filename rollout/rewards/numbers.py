"""Reads a number in any usual spelling, exactly. The text must be `notation.plain`."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from rollout.rewards.notation import SCALES

LONGEST_NUMBER = 1000
# How far a decimal may be from a value that no decimal can spell. Both must hold.
ROUNDING_ERROR, RELATIVE_ROUNDING_ERROR = Fraction(5, 10**7), Fraction(1, 10**5)

_GROUPED = "|".join(rf"[1-9]\d{{0,2}}(?:{mark}\d{{3}})+(?!\d)" for mark in ",' ")
_INDIAN = r"[1-9]\d?(?:,\d\d){1,3},\d{3}(?!\d)"
_DECIMAL = rf"(?:(?:{_GROUPED}|{_INDIAN}|\d++)(?:\.\d++)?|(?<![\w.])\.\d++)"
_POWER = r"10 ?(?:\^|\*\*) ?(?:\{ ?[-+]? ?\d{1,3} ?\}|\([-+]?\d{1,3}\)|[-+]?\d{1,3}(?![\d^]|\.\d))"
NUMBER = re.compile(
    # A minus after a digit or a bracket is a subtraction or a range, not a sign.
    r"(?P<minus>(?<![\w)}])-|\A- )?(?<!\d)(?:"
    rf"(?P<bare_power>{_POWER})|(?:"
    rf"(?:(?P<whole>\d++) ?(?=\\frac)|(?P<whole_before_slash>\d++) (?=\d{{1,2}}/\d))?"
    rf"(?:\\frac ?(?P<top>\{{ ?-?{_DECIMAL} ?\}}|\d) ?(?P<bottom>\{{ ?-?{_DECIMAL} ?\}}|\d)"
    rf"|(?P<recurring>\d*+\.\d*+)\\(?:overline|bar)\{{(?P<period>\d++)\}}"
    rf"|(?P<decimal>{_DECIMAL})(?: ?/ ?(?P<divisor>{_DECIMAL}))?))"
    rf"(?:\.?[eE](?P<exponent>[-+]?\d{{1,3}})\b| ?(?:\\times|\\cdot|[x*]) ?(?P<power>{_POWER}))?)"
    rf"(?: (?P<scale>(?i:{'|'.join(SCALES)}))\b)?(?P<percent> ?(?:%|percent\b))?"
)
_UNIT = re.compile(
    r"(?: ?°[CF]?|st|nd|rd|th| ?[mgshlL](?:/[sh])?(?:\^\{?[23]\}?)?"
    r"| (?:[NJWVK]|\\Omega|[a-z]?[A-Z][A-Za-z]{1,3}|[kmM][NJWV]))?"
)


@dataclass(frozen=True)
class Number:
    face: Fraction
    """What stands before a percent sign."""
    is_percent: bool = False
    is_decimal: bool = False
    """Written with a point, so perhaps rounded."""

    @property
    def value(self) -> Fraction:
        return self.face / 100 if self.is_percent else self.face

    def equals(self, other: "Number") -> bool:
        """60% is both 0.6 and 60, since datasets store either."""
        pairs = [(self.value, other.value), (self.face, other.face)]
        return any(
            ours == theirs
            or (self.is_decimal and _is_rounded(ours, theirs))
            or (other.is_decimal and _is_rounded(theirs, ours))
            for ours, theirs in pairs
        )


def as_number(formula: str) -> Number | None:
    """If it is one number, with at most a unit."""
    formula = formula.strip().removeprefix("+")
    if formula[:1] + formula[-1:] in ("()", "[]", "{}") and "," not in formula:
        formula = formula[1:-1].strip()
    found = NUMBER.match(formula)
    return number_of(found) if found and _UNIT.fullmatch(formula, found.end()) else None


def unit_of(formula: str) -> str:
    """What `as_number` passes over at the end of an equation or a number."""
    value = formula.rpartition("=")[2].strip()
    found = NUMBER.match(value)
    return value[found.end() :] if found and _UNIT.fullmatch(value, found.end()) else ""


def number_of(found: re.Match[str]) -> Number | None:
    if len(found[0]) > LONGEST_NUMBER:
        return None
    if found["recurring"]:
        places = len(found["recurring"].partition(".")[2])
        period = _value(found["period"]) / (10 ** len(found["period"]) - 1)
        value = _value(f"0{found['recurring']}") + period / 10**places
    elif divisor := _value(found["bottom"] or found["divisor"] or "1"):
        value = _value(found["top"] or found["decimal"] or "1") / divisor
    else:
        return None
    if whole := found["whole"] or found["whole_before_slash"]:
        if not 0 < value < 1:  # a product, not a mixed number
            return None
        value += int(whole)
    power = found["power"] or found["bare_power"] or "100"
    value *= Fraction(10) ** int(found["exponent"] or re.sub(r"[^-\d]", "", power[2:]))
    value *= SCALES.get((found["scale"] or "").lower(), 1)
    is_decimal = "." in (found["decimal"] or "") and not found["divisor"]
    return Number(-value if found["minus"] else value, bool(found["percent"]), is_decimal)


def _value(digits: str) -> Fraction:
    return Fraction(Decimal(re.sub("[{},' ]", "", digits)))


def _is_rounded(decimal: Fraction, exact: Fraction) -> bool:
    has_a_decimal = pow(10, exact.denominator.bit_length(), exact.denominator) == 0
    error = abs(decimal - exact)
    return not has_a_decimal and error <= min(ROUNDING_ERROR, RELATIVE_ROUNDING_ERROR * abs(exact))
