"""Takes the typesetting out of an answer, and tells its formulas from the words around them."""

import re
import unicodedata
from dataclasses import dataclass, field

from rollout.rewards.units import UNITS

SCALES = {
    "dozen": 12,
    "hundred": 10**2,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
CURRENCIES = "$€£¥₹₽₩₺₪¢"
# A single letter is no word, as it may be a variable.
_UNIT_SYMBOLS = {
    "mm",
    "cm",
    "dm",
    "km",
    "nm",
    "mg",
    "kg",
    "ml",
    "mL",
    "ms",
    "hr",
    "ft",
    "yd",
    "lb",
    "lbs",
    "mph",
    "kgs",
}
_SHORT_WORDS = {
    *("am", "an", "as", "at", "be", "by", "do", "go", "he", "if", "in", "is", "it", "me", "my", "no", "of"),
    *("on", "or", "oz", "pm", "so", "sq", "to", "up", "us", "we", "hrs"),
}
_FUNCTIONS = {"sqrt", "sin", "cos", "tan", "cot", "sec", "csc", "log", "ln", "exp", "pi", "abs", "inf"}
_PARTS_OF_NUMBERS = {*SCALES, "percent", "infinity"}
_CIRCUMSTANCES = {"after", "in", "over", "for", "per", "within", "during", "every"}
_DOUBTS = {"maybe", "perhaps", "possibly", "alternatively", "might", "else", "otherwise"}
_HEDGES = {"or", *_DOUBTS}

_CHARACTERS = str.maketrans(
    {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # full-width forms
    | dict.fromkeys("\u2212\u2013", "-")
    | dict.fromkeys("\u00a0\u2009\u202f~", " ")
    | {"\u00d7": r" \times ", "\u00b7": r" \cdot ", "\u2044": "/", "π": r"\pi ", "∞": r"\infty "}
    | {"±": r"\pm ", "℃": "°C", "\u3002": ". ", "\u3001": ", "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "\u222a": r"\cup ", "∈": r"\in "}
    | dict.fromkeys("✅✓✔∎", "")
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_TEXT = re.compile(r"\\(?:text(?:rm|bf|it|normal)?|math(?:rm|it)|mbox)\s*+\{((?>(?:[^{}]|\{[^{}]*+\})*))\}")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\", r"\\\\{}"),  # so that a matrix's line break is not read as the start of a command
        (r"\\[()\[\]]|\$\$|\\[,;: ]|\\q?quad|\\displaystyle", " "),
        (r"\\!|\\(?:left|right)(?![a-z])\.?|`", ""),
        (r"(?<![\w)])\*\*|\*\*(?![\w(])", ""),  # bold, not a power
        (r"\\(?:mathbf|boldsymbol|bm|underline)\{([^{}]*+)\}", r"\1"),
        (r"\\(?:begin|end)\{(?:align|equation|gather)(?:ed|\*)?\}|&(?==)", ""),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\(?:approx|simeq)", "≈"),
        (r"\\([lg]eq)slant", r"\\\1"),
        (r"(?<![\d)])!=|=/=", r"\\ne "),
        (r"<<[^<>]*+>>", ""),  # GSM8K's notes for a calculator
        (r" ?(?:[=-]>|[→⇒]|\\(?:Rightarrow|implies|therefore))", ": "),
        (r"\\mu ?\\(?:text|mathrm)\{ ?", r"\\text{µ"),  # a unit's prefix
        (r"(?<=\d) \(([mgsL](?:\^\{?[23]\}?)?)\)", r" \\text{\1}"),
        (r"(?<=\d)\{,\}(?!\d{3}(?!\d))|(?<=\b0)\{,\}", "."),  # a decimal comma
        (r"\{,\}", ","),
        (r"(?:\{\})?\^(?:\\circ|\{\s*+\\circ\s*+\})|\\degree", "°"),
        (r"\\?%", "%"),
        (rf"(?<=[{CURRENCIES}])(\d[\d.,]*+) ?K\b(?!\$)", r"\1k"),  # money is not in kelvins
        (rf"\\?[{CURRENCIES}]|\\(?:euro|pounds)", ""),
        (r"√\s*+(\d[\d.]*+|\w|\([^()]*+\))", r"\\sqrt{\1}"),
        (r"\b[Nn]egative (?=\d)", "-"),
        (r"\b([a-z])\.([a-z])\.", r"\\text{\1\2}"),  # i.e. and p.m.
        (r"\bper cent\b", "percent"),
        (r"\\\\\{\}", r"\\\\"),
    ]
]
_GREEK = "\u0370-\u03ff"
_TOKEN = re.compile(
    rf"(?P<text>{_TEXT.pattern})(?:\^\{{?-?\d\}}?)?|\\[a-zA-Z]++|\\.|(?P<brace>[{{}}])"
    r"|(?P<stop>(?:[.?]|(?<! ):)(?=\s|\Z)|(?<!\d)!|\n|\u2014)"
    rf"|(?P<word>[^\W\d_{_GREEK}]++)(?:['\u2019][a-z]++|(?>(?:/[a-z]++)*)(?:\^\{{?-?\d\}}?)?)"
)
_NEXT_IS_WORD = re.compile(r" [a-zA-Z]{2}")
_NEXT_IS_NUMBER = re.compile(r"\.? \d")
_REST_OF_COMPOUND = re.compile(r"-[a-z]{5}")  # t-shirts
_RULES_OUT = re.compile(r"(?:[,(]|and) ?not \Z")  # "15, not 12"
_BARE_NUMBER = re.compile(r"-?[\d.,/]++")
_HYPHEN = re.compile(r"(?<=[a-zA-Z])-(?=\w)")


@dataclass
class Formula:
    text: str
    start: int
    end: int
    before: list[str] = field(default_factory=list)
    """The words since the last formula, in lower case, with "." for the end of a sentence."""
    after: list[str] = field(default_factory=list)


def plain(text: str) -> str:
    """With one spelling for what has several, and without currencies, spacing and math delimiters."""
    if text.isascii() and text.isdigit():  # as most answers are
        return text
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda part: _as_fraction(part[0]), text).translate(_CHARACTERS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return re.sub(r"[^\S\n]+", " ", _TEXT.sub(_unwrapped_if_math, text.strip())).strip()


def without_text_commands(text: str) -> str:
    return _TEXT.sub(lambda command: command[1], text)


def formulas(text: str) -> list[Formula]:
    """What stands between the words of a `plain` text."""
    found: list[Formula] = []
    words: list[str] = []
    start = depth = 0

    def end_formula(end: int) -> None:
        nonlocal words
        if formula := _trimmed(text[start:end]):
            before, words = words, []
            position = text.find(formula, start)
            found.append(Formula(formula, position, position + len(formula), before, words))

    for token in _TOKEN.finditer(text):
        if token["brace"]:
            depth = max(0, depth + (1 if token["brace"] == "{" else -1))
        elif depth == 0 and (token["stop"] or _is_word(token)):
            end_formula(token.start())
            words += ["."] if token["stop"] else without_text_commands(token[0]).lower().split()
            start = token.end() + bool(_HYPHEN.match(text, token.end()))
    end_formula(len(text))
    return found


def conclusions(text: str, is_stated: bool, needs_digit: bool = False) -> list[Formula]:
    """The formula that a `plain` text comes to, or all of them if it offers several.

    That is the last one, unless the text `is_stated` as an answer and opens with it: "72 clips in 2 days".
    """
    groups: list[list[Formula]] = []
    for formula in formulas(text):
        is_ruled_out = (
            groups
            and formula.before[-1:] == ["not"]
            and _RULES_OUT.search(text, max(0, formula.start - 10), formula.start)
        )
        if is_ruled_out or (needs_digit and not re.search(r"\d", formula.text)):
            continue
        if groups and (
            _are_joined(groups[-1][-1], formula, is_stated) or _are_listed(text, groups[-1][-1], formula)
        ):
            groups[-1].append(formula)
        elif not (groups and re.fullmatch("[a-zA-Z]", formula.text) and formula.before[-1:] != ["is"]):
            groups.append([formula])
    if not groups:
        return []
    if is_stated:  # in "She has 13 after 5 weeks", the 5 is only a circumstance
        groups = [group for group in groups if _CIRCUMSTANCES.isdisjoint(group[0].before[-1:])] or groups
    first, *others = groups[0]
    opens_with_it = is_stated and not first.before and not others and not re.search(r"\d ?[-+*=]", first.text)
    return groups[0 if opens_with_it else -1]


def _are_joined(first: Formula, second: Formula, is_stated: bool) -> bool:
    between = [word for word in second.before if word != "."]
    if is_stated and len(between) <= 1 and between not in (["is"], ["equals"], ["so"]):
        return True
    if is_stated and not _DOUBTS.isdisjoint(between):
        return True
    if between == ["and"]:
        return "." not in second.before
    # "3 days or 4 days" is a hedge, and "2 days, or 48 hours" is not.
    while between and between[0] in second.after[:3] and between[0] not in _HEDGES:
        between.pop(0)
    if second.after[:1] in ([], ["."]) and "." not in second.before:
        between = between[-1:] if between[-1:] and between[-1] in _HEDGES else between
    return bool(between) and between[0] in _HEDGES and len(between) <= 4


def _are_listed(text: str, first: Formula, second: Formula) -> bool:
    """Whether they are two guesses in the same words, as in "10 cats, 11 cats" or on two lines."""
    if not (_BARE_NUMBER.fullmatch(first.text) and _BARE_NUMBER.fullmatch(second.text)):
        return False
    if re.search(r"[=≈:*/(]", text[first.end : second.start]):
        return False
    between, before, after = (
        [word for word in words if word != "."] for words in (second.before, first.before, second.after)
    )
    return between in ([], after, after + before)


def _is_word(token: re.Match[str]) -> bool:
    text, start, word = token.string, token.start(), token["word"]
    if text[start - 1 : start] in ("_", "^") or not (word or token["text"]):
        return False
    if token["text"] or word in _UNIT_SYMBOLS or (len(word) > 3 and word in UNITS) or not word.isascii():
        return True
    if text[start - 1 : start].isdigit() or word.lower() in _PARTS_OF_NUMBERS:
        return False
    if word in _FUNCTIONS:  # but seconds, if nothing follows
        return word == "sec" and not text[token.end() : token.end() + 2].strip(" .,")
    if len(word) == 1:
        is_contraction = token[0][1:2] in ("'", "\u2019")
        is_article = token[0] in ("a", "A", "I") and _NEXT_IS_WORD.match(text, token.end())
        return bool(is_contraction or is_article or _REST_OF_COMPOUND.match(text, token.end()))
    if _NEXT_IS_NUMBER.match(text, token.end()):  # a product would have its number first
        return True
    return word.lower() in _SHORT_WORDS or (len(word) > 2 and bool(re.search("[aeiou]|y$", word, re.I)))


def _trimmed(formula: str) -> str:
    """Without the punctuation that belongs to the sentence. Empty if that is all."""
    formula = re.sub(r" \([^\w()]*+\)[ ,.]*+\Z", "", formula)  # brackets around nothing
    formula = formula.lstrip(" ,;:*\"')]#=≈/").rstrip(' ,;:.*"([#/-')
    if formula.count("(") + formula.count("[") < formula.count(")") + formula.count("]"):
        formula = formula.rstrip(" )]")
    elif formula.count("(") > formula.count(")") + formula.count("]"):
        formula = formula.removeprefix("(")
    return formula if re.search(r"[^\W_]", formula) else ""


def _unwrapped_if_math(command: re.Match[str]) -> str:
    inside = command[1]
    words = inside.lower().split()
    is_math = re.search(r"(?<![\^{-])\d|%|\\(?!cdot|mu|Omega)", inside) or inside in (
        "d",
        "e",
        "i",
        *_FUNCTIONS - {"sec"},
    )
    is_choice = len(command[0]) == len(command.string) and re.fullmatch(r"\(?[A-Za-z]\)?", inside.strip())
    return inside if is_math or is_choice or _PARTS_OF_NUMBERS.intersection(words) else command[0]


def _as_fraction(character: str) -> str:
    return "\\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", character).split("\u2044"))
