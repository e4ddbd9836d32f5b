"""Whether a reply's final answer is the expected one: as a number, as mathematics, or as text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rollout.chat.final_answers import FinalAnswer, read_final_answer
from rollout.rewards.notation import Formula, conclusions, formulas, plain, without_text_commands
from rollout.rewards.numbers import NUMBER, Number, as_number, unit_of
from rollout.rewards.symbolic import are_equivalent, can_read
from rollout.rewards.units import Unit, read_unit, units_differ
from rollout.rewards.wording import are_stated

LONGEST_UNIT = 60
_BASE = re.compile(r"\d_\{?(\d++)")
_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?"
    r"(?:\((?P<bracketed>[A-J])\)|(?P<letter>[A-J])(?=[.:)]|,? (?:since|because|as)\b| \(|\Z))"
)
_REASON = re.compile(r"\b(?:since|because|as)\b")
_OTHER_CHOICE = re.compile(
    r"\([A-J]\)|(?<![\w°])[A-J](?:[.:),]|\Z)|\b(?:or|and) [A-J]\b"
    r"|\b(?:maybe|wrong|incorrect)\b|\A\W*+(?:or|is not)\b"
)


@dataclass(frozen=True)
class Value:
    formula: str
    unit: Unit


def expected_number(answer: str) -> Number | None:
    """A number alone, or one that a worked solution marks."""
    if number := as_number(answer.rpartition("####")[2].strip().removeprefix("$")):
        return number
    final = read_final_answer(answer)
    found = [formula for statement in final.statements for formula in formulas(plain(statement))]
    if len(found) != 1 or (final.mark == "none" and found[0].before):
        return None
    return _stated_number(found[0].text)


def same_number(final: FinalAnswer, answer: str) -> bool:
    expected, given = expected_number(answer), _concluded_values(final, needs_digit=True)
    if not (expected and given):
        return False
    if any(value.unit for value in given) and _units_differ(
        given, _expected_values(read_final_answer(answer))
    ):
        return False
    numbers = (_stated_number(value.formula) for value in given)
    return all(number and number.equals(expected) for number in numbers)


def same_math(final: FinalAnswer, answer: str) -> bool:
    reference = read_final_answer(answer)
    stated = ", ".join(reference.statements)
    if _all_or_together(final.statements, lambda given: _same_words(given, stated)):
        return True
    choice = re.fullmatch(r"\(?([A-J])\)?", _without_markup(stated))
    if choice and _all_or_together(final.statements, lambda given: _choice(given) == choice[1]):
        return True
    values = _expected_values(reference)
    expected = ", ".join(value.formula for value in values)

    def is_right(given: list[Value]) -> bool:
        said = list(dict.fromkeys(value.formula for value in given))
        return not _units_differ(given, values) and _all_or_together(
            said, lambda each: _same_formula(each, expected)
        )

    if not expected or _contradicts_working(final, reference):
        return False
    if len(values) > 1 and final.mark != "none" and is_right(_all_values(final)):
        return True
    return is_right(_concluded_values(final, final.mark == "none" and as_number(expected) is not None))


def is_only_text_to_math(answer: str) -> bool:
    expected = ", ".join(value.formula for value in _expected_values(read_final_answer(answer)))
    return not (expected and (as_number(expected) or can_read(expected)))


def same_text(final: FinalAnswer, answer: str) -> bool:
    reference = read_final_answer(answer)
    if final.content and final.content.split() == reference.content.split():
        return True
    expected = ", ".join(reference.statements) if reference.mark == "sign" else reference.content
    return _all_or_together(final.statements, lambda given: _same_text(given, expected))


def _all_or_together(given: Sequence[str], is_right: Callable[[str], bool]) -> bool:
    """Several values must each be the answer, or make it up between them. So a hedge earns nothing."""
    if not given or not all(given):
        return False
    return all(map(is_right, given)) or (len(given) > 1 and is_right(", ".join(given)))


def _concluded_values(final: FinalAnswer, needs_digit: bool) -> list[Value]:
    """None at all if one of its statements has no formula, or has words that could change it."""
    values = []
    for text in map(plain, final.statements):
        if final.mark != "sign":  # an exclamation, not a factorial
            text = re.sub(r"(?<=\d)!\Z", "", text)
        if final.mark == "none":  # a list's bullet is no minus
            text = re.sub(r"(?m)^ ?- ", "", text)
        found = conclusions(text, final.mark != "none", needs_digit)
        if not found or not are_stated(text, found):
            return []
        values += [_value(text, formula) for formula in found]
    return values


def _all_values(final: FinalAnswer) -> list[Value]:
    """For an answer in several parts, such as "5000 pens for a cost of 200"."""
    values = []
    for text in map(plain, final.statements):
        found = [formula for formula in formulas(text) if not _is_a_name(formula)]
        if not found or not are_stated(text, found):
            return []
        values += [_value(text, formula) for formula in found]
    return values


def _is_a_name(formula: Formula) -> bool:
    """As k is in "for any integer k"."""
    return len(formula.text) == 1 and formula.text.isalpha() and len(formula.before) > 1


def _expected_values(reference: FinalAnswer) -> list[Value]:
    """None for an answer in words, such as "all primes but 2", or in sentences that state several things."""
    text = plain(", ".join(reference.statements))
    found = formulas(text)
    if not found:
        return []
    if not found[0].before:
        return _all_values(reference)
    is_sentence = "." in found[0].before + found[-1].after or found[-1].before[-1:] in (["is"], ["are"])
    concluded = conclusions(text, is_stated=False)
    working = [formula for formula in found if formula.end <= concluded[0].start]
    is_drawn_from_it = re.search(r"(?i)\b(?:so|thus|hence|therefore)\b[^.]*\Z", text[: concluded[0].start])
    states_more = any(
        "=" in each.text or each.before[-1:] in (["is"], ["are"], ["about"]) for each in working
    )
    is_the_point = "=" in concluded[0].text or concluded[0].before[-1:] in (["is"], ["are"])
    if not is_sentence or (working and not is_drawn_from_it and (states_more or not is_the_point)):
        return []
    return _concluded_values(FinalAnswer([text], "none", text), needs_digit=False)


def _contradicts_working(final: FinalAnswer, reference: FinalAnswer) -> bool:
    """Whether a marked answer repeats the reference's sentence, but with other values in it."""
    if final.mark == "none":
        return False
    ours, theirs = (formulas(plain(", ".join(each.statements))) for each in (final, reference))
    our_words, words = ([set(each.before) - {"."} for each in found] for found in (ours, theirs))
    if len(ours) < 2 or not ours[0].before or our_words != words:
        return False
    return not all(
        a.text == b.text or _same_formula(a.text, b.text) for a, b in zip(ours, theirs, strict=True)
    )


def _value(text: str, formula: Formula) -> Value:
    following = without_text_commands(text[formula.end : formula.end + LONGEST_UNIT].partition("\n")[0])
    return Value(formula.text, read_unit(f"{unit_of(formula.text)}{following}"))


def _units_differ(given: list[Value], expected: list[Value]) -> bool:
    """A value is compared with the expected one that is written alike, or else with any."""
    for value in given:
        alike = [each for each in expected if each.formula == value.formula] or expected
        if alike and all(units_differ(value.unit, each.unit) for each in alike):
            return True
    return False


def _choice(statement: str) -> str | None:
    """The letter of "(D) 30" or "D, since it melts", if no other is offered."""
    text = _without_markup(statement)
    found = _CHOICE.match(text)
    if not found or _OTHER_CHOICE.search(_REASON.split(text[found.end() :])[0]):
        return None
    return found["bracketed"] or found["letter"]


def _without_markup(text: str) -> str:
    return " ".join(without_text_commands(plain(text)).split()).strip(" .")


def _stated_number(formula: str) -> Number | None:
    """Also from x = 7, 3 + 4 = 7, or 7 (3 + 4)."""
    before, _, value = formula.replace("≈", "=").rpartition("=")
    if re.search(r"[,;](?!\d{3})|[<>!]\Z", before):  # x = 3, y = 7
        return None
    if re.search(r"[<>]|\\(?:[lg]eq?|neq?|not)\b", before):
        return None
    value, _, aside = value.strip().partition(" (")
    is_working = aside.find(")") == len(aside) - 1 and re.search(r"\d ?[-+*/\\]", aside)
    return as_number(value) if not aside or is_working else None


def _same_formula(given: str, expected: str) -> bool:
    ours, theirs = _BASE.findall(given), _BASE.findall(expected)
    if ours and theirs and ours != theirs:  # math-verify drops the 8 of 52_8
        return False
    unrounded, is_rounded, _ = given.partition("≈")
    if (
        is_rounded
        and "≈" not in expected
        and re.search(r"[\\/^]", unrounded)
        and _same_formula(unrounded, expected)
    ):
        return True
    given, expected = given.replace("≈", "="), expected.replace("≈", "=")
    # In 2m or 2 AB, the letters may be variables.
    expected_value = None if re.search(r"\d[mgshlL]|\d [A-Z]{2}", expected) else as_number(expected)
    if expected_value and (given_value := as_number(given.rpartition("=")[2])) and _stated_number(given):
        return given_value.equals(expected_value)
    return are_equivalent(given, expected)


def _same_words(given: str, expected: str) -> bool:
    """Capitals matter in a formula, but not in a word."""
    given, expected = _without_markup(given), _without_markup(expected)
    if not formulas(expected):
        given, expected = given.casefold(), expected.casefold()
    return bool(expected) and given == expected


def _same_text(given: str, expected: str) -> bool:
    """Equal but for white space, or one number in two spellings. Zeros in front make it a code."""
    if _bare(given) == _bare(expected):
        return bool(_bare(expected))
    given, expected = (without_text_commands(plain(text)) for text in (given, expected))
    ours, theirs = NUMBER.match(given), NUMBER.match(expected)
    if not (ours and theirs) or any(re.match(r"0\d", text) for text in (given, expected)):
        return False
    unit, expected_unit = given[ours.end() :].strip(" ."), expected[theirs.end() :].strip(" .")
    found = formulas(given)
    is_only_a_unit = (
        len(unit.split()) <= 2 and [each.text for each in found] == [ours[0]] and are_stated(given, found)
    )
    if unit != expected_unit and (expected_unit or not is_only_a_unit):
        return False
    number, expected_value = as_number(ours[0]), as_number(theirs[0])
    return bool(number and expected_value and number.equals(expected_value))


def _bare(text: str) -> list[str]:
    return without_text_commands(text).split()
