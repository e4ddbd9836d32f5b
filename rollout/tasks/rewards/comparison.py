"""Whether a reply's final answer is the expected one: as a number, as mathematics, or as text."""

import re
from collections.abc import Callable, Sequence

from rollout.chat.final_answers import FinalAnswer, read_final_answer
from rollout.tasks.rewards.notation import UNIT_SYMBOLS, conclusions, formulas, plain, without_text_commands
from rollout.tasks.rewards.numbers import NUMBER, Number, as_number, last_number
from rollout.tasks.rewards.symbolic import are_equivalent, can_read

_LAST_UNIT = re.compile(r"[\d}] *+([a-zA-Z]++)\.?\Z")
_COMPARABLE_UNITS = {*UNIT_SYMBOLS - {"lbs", "hr"}, "m", "g", "s", "l", "L", "am", "pm", "AM", "PM"}
_LAST_BASE = re.compile(r"\d_\{?(\d++)\}?\.?\Z")


def expected_number(answer: str) -> Number | None:
    """A number alone, or one that a worked solution marks."""
    if number := as_number(answer.rpartition("####")[2].strip().removeprefix("$")):
        return number
    final = read_final_answer(answer)
    found = [formula for statement in final.statements for formula in formulas(plain(statement))]
    if len(found) != 1 or (final.mark == "none" and found[0].before):
        return None
    return _stated_number(found[0].text)


def final_numbers(final: FinalAnswer) -> list[Number | None]:
    """None stands for a value that is no number."""
    if final.mark != "none":
        return [_stated_number(formula) for formula in _conclusions(final, needs_digit=True)]
    found = conclusions(plain(final.content), is_stated=False, needs_digit=True)
    if found and found[-1].before == ["and"]:  # in running text, "47 and 6" is no hedge
        found = found[-1:]
    return [last_number(formula.text) for formula in found]


def same_number(final: FinalAnswer, expected: Number) -> bool:
    given = final_numbers(final)
    return bool(given) and all(number and number.equals(expected) for number in given)


def same_math(final: FinalAnswer, answer: str) -> bool:
    reference = read_final_answer(answer)
    stated = ", ".join(reference.statements)
    if _all_or_together(final.statements, lambda given: _same_words(given, stated)):
        return True
    expected = _expected_formula(reference)
    if not expected or any(_units_differ(given, stated) for given in final.statements):
        return False
    given = _conclusions(final, needs_digit=final.mark == "none" and as_number(expected) is not None)
    return _all_or_together(given, lambda formula: _same_formula(formula, expected))


def is_only_text_to_math(answer: str) -> bool:
    expected = _expected_formula(read_final_answer(answer))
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


def _conclusions(final: FinalAnswer, needs_digit: bool) -> list[str]:
    """A statement without any formula gives an empty one, which still counts against the others."""
    found = []
    for statement in map(plain, final.statements):
        if final.mark != "sign":  # an exclamation, not a factorial
            statement = re.sub(r"(?<=\d)!\Z", "", statement)
        concluded = conclusions(statement, final.mark != "none", needs_digit)
        if not concluded and final.mark == "phrase":  # as in "Here is the answer: see above"
            concluded = conclusions(plain(final.content), False, needs_digit)
        found += [formula.text for formula in concluded] or [""]
    return list(dict.fromkeys(found))


def _expected_formula(reference: FinalAnswer) -> str:
    """Empty for an answer in words, such as "all primes but 2"."""
    found = [formula for statement in reference.statements for formula in formulas(plain(statement))]
    if not found:
        return ""
    is_sentence = "." in found[0].before + found[-1].after or found[-1].before[-1:] in (["is"], ["are"])
    if found[0].before and not is_sentence:
        return ""
    is_stated = reference.mark != "none" or not found[0].before
    concluded = (conclusions(plain(statement), is_stated) for statement in reference.statements)
    return ", ".join(formula.text for group in concluded for formula in group)


def _stated_number(formula: str) -> Number | None:
    """Also from x = 7, 3 + 4 = 7, or 7 (3 + 4)."""
    before, _, value = formula.replace("≈", "=").rpartition("=")
    if re.search(r"[,;](?!\d{3})|[<>!]\Z", before):  # x = 3, y = 7
        return None
    value, _, aside = value.strip().partition(" (")
    is_working = aside.find(")") == len(aside) - 1 and re.search(r"[-+*/\\]", aside)
    return as_number(value) if not aside or is_working else None


def _same_formula(given: str, expected: str) -> bool:
    unrounded, is_rounded, _ = given.partition("≈")
    if is_rounded and re.search(r"[\\/^]", unrounded) and _same_formula(unrounded, expected):
        return True
    given, expected = given.replace("≈", "="), expected.replace("≈", "=")
    # In 2m or 2 AB, the letters may be variables.
    expected_value = None if re.search(r"\d[mgshlL]|\d [A-Z]{2}", expected) else as_number(expected)
    if expected_value and (given_value := as_number(given.rpartition("=")[2])) and _stated_number(given):
        return given_value.equals(expected_value)
    return are_equivalent(given, expected)


def _same_words(given: str, expected: str) -> bool:
    """Capitals matter in a formula, but not in a word."""
    given, expected = (without_text_commands(plain(text)).strip(" .") for text in (given, expected))
    if not formulas(expected):
        given, expected = given.casefold(), expected.casefold()
    return bool(expected) and given.split() == expected.split()


def _units_differ(given: str, expected: str) -> bool:
    endings = [
        _LAST_UNIT.search(without_text_commands(plain(text[-200:])).strip()) for text in (given, expected)
    ]
    bases = [_LAST_BASE.search(plain(text[-200:])) for text in (given, expected)]
    if len({base[1] for base in bases if base}) > 1:  # math-verify drops the 8 of 52_8
        return True
    units = [ending[1] for ending in endings if ending and ending[1] in _COMPARABLE_UNITS]
    return len({unit.lower() for unit in units}) > 1


def _same_text(given: str, expected: str) -> bool:
    """Equal but for white space, or one number in two spellings. Zeros in front make it a code."""
    if _bare(given) == _bare(expected):
        return bool(_bare(expected))
    given, expected = (without_text_commands(plain(text)) for text in (given, expected))
    ours, theirs = NUMBER.match(given), NUMBER.match(expected)
    if not (ours and theirs) or any(re.match(r"0\d", text) for text in (given, expected)):
        return False
    unit, expected_unit = given[ours.end() :].strip(" ."), expected[theirs.end() :].strip(" .")
    is_only_a_unit = len(unit.split()) <= 2 and [formula.text for formula in formulas(given)] == [ours[0]]
    if unit != expected_unit and (expected_unit or not is_only_a_unit):
        return False
    number, expected_value = as_number(ours[0]), as_number(theirs[0])
    return bool(number and expected_value and number.equals(expected_value))


def _bare(text: str) -> list[str]:
    return without_text_commands(text).split()
