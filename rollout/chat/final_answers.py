"""Finds where a reply states its final answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from rollout.chat.accents import composed
from rollout.chat.replies import DEFAULT_FORMAT, ReplyFormat

ANSWER, END_ANSWER = "<answer>", "</answer>"
BOX = "\\boxed{"

_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*+\{)|\\.|[{}]")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed ++([^\s${][^\s$]*+)")
_HASHES = re.compile(r"(?<!#)#{4,}+\s*+((?>(?:(?!####).)*))")
# Unlike a heading such as "#### Part 2" or "#### 2. Costs".
_OPENS_WITH_VALUE = re.compile(r"[^\w\n]*+(?:\\[a-z]|\d(?!\d*+[.):][\s*]++[^\W\d]))")
_LETTER = re.compile(r"[^\W\d_]")
_PHRASE = re.compile(
    r"(?:\banswer[*_ ]*+(?:is\b[*_ ]*+:?|[:\uff1a]|(?=\n))|答案[是为]?[:\uff1a]?)(?:\*\*|__)?\s*+",
    re.IGNORECASE,
)
# All that stands between two phrases, where the second does not correct the first.
_GUESS = re.compile(r"([^\w\n]{0,4}\d\S{0,40}?(?: [^\W\d]{1,20})?)[.\n][\s*]*+(?:[Tt]he )?")
_SENTENCE_END = re.compile(r"\.(?:\s|\Z)|\u3002|\n")
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)
_STARTS_WORKING = re.compile(r"=|[^\W\d_]{2,}+\W++[^\W\d_]{2,}+\W++[^\W\d_]{2}")
LONGEST_STATEMENT_IN_PASSING = 200
_SIGN = re.compile(rf"\\boxed|\\fbox|{ANSWER}|#{{4,}}+")
_MOVES_ON = re.compile(
    r"\b(?:wait|actually|oops|sorry|mistake|wrong|correct\w*|final\w*|so|then|thus|hence|therefore|total)\b",
    re.IGNORECASE,
)
_DOUBT = re.compile(
    r"\b(?:or|either|also|maybe|perhaps|possibly|alternatively|otherwise|might|could)\b", re.IGNORECASE
)
LEAD_IN_CHARACTERS = 60  # a box often has a line of its own, after the words that lead to it


@dataclass(frozen=True)
class FinalAnswer:
    statements: list[str]
    """Several are either the parts of one answer, or a hedge."""
    mark: Literal["sign", "phrase", "none"]
    """A sign is \\boxed{}, <answer> or ####, and a phrase is "Answer:" or "the answer is"."""
    content: str
    """All of the reply but its thinking and its tool calls."""
    before: str = ""
    after: str = ""
    """The text on either side of the last box, or before the phrase, which may deny what is marked."""


def read_final_answer(reply: str, reply_format: ReplyFormat = DEFAULT_FORMAT) -> FinalAnswer:
    """`reply` begins with whatever of it the prompt held, such as an opening <think>."""
    content = composed(reply_format.graded_part(reply).content)
    if signed := [text.strip() for text in _signed(content) if text.strip()]:
        before, is_boxed, after = content.rpartition(f"{BOX}{signed[-1]}}}")
        return FinalAnswer(list(dict.fromkeys(signed)), "sign", content, before, after if is_boxed else "")
    *_, earlier, phrase = None, None, *_PHRASE.finditer(content)
    if phrase and (stated := _after_phrase(content[phrase.end() :])):
        guess = earlier and _GUESS.fullmatch(content, earlier.end(), phrase.start())
        statements = [guess[1], stated] if guess else [stated]
        return FinalAnswer(statements, "phrase", content, content[: phrase.end()])
    return FinalAnswer([content] if content else [], "none", content)


def readings_of(reply: str, reply_format: ReplyFormat = DEFAULT_FORMAT) -> list[FinalAnswer]:
    """Its marked answers together, and the last alone if it corrects them or concludes from them."""
    final = read_final_answer(reply, reply_format)
    if len(final.statements) < 2 or final.mark != "sign":
        return [final]
    text = final.content
    signs = [sign.start() for sign in _SIGN.finditer(text)]
    breaks = [end.end() for end in _SENTENCE_END.finditer(text, 0, signs[-1])]
    earlier = [start for start in signs if breaks and start < breaks[-1]]
    if not earlier or not _MOVES_ON.search(text, earlier[-1], signs[-1]):
        return [final]
    if _DOUBT.search(text, max(earlier[-1], breaks[-1] - LEAD_IN_CHARACTERS)):
        return [final]
    return [final, read_final_answer(text[breaks[-1] :])]


def _signed(text: str) -> Iterator[str]:
    *closed, rest = text.split(END_ANSWER)
    for part in closed:
        before, opened, inside = part.rpartition(ANSWER)
        yield from _boxes(before)
        yield from _boxes(inside) or ([inside] if opened else [])
    yield from _boxes(rest)
    yield from _after_hashes(rest)


def _boxes(text: str) -> list[str]:
    """Of nested ones, the innermost. One that is cut off, or empty, states nothing."""
    boxes: list[str] = []
    start, depth = None, 0
    for token in _BOX_OR_BRACE.finditer(text):
        if token["box"]:
            start, depth = token.end(), 0
        depth += 1 if token["box"] else {"{": 1, "}": -1}.get(token[0], 0)
        if start is not None and depth == 0:
            boxes.append(text[start : token.start()].replace("\n", " "))
            start = None
    return [box for box in boxes if box.strip()] or _BOX_WITHOUT_BRACES.findall(text)


def _after_hashes(text: str) -> Iterator[str]:
    """GSM8K's mark is also Markdown's for a heading. Above the last line, it must look like an answer."""
    has_box = BOX in text
    text = text.rpartition(BOX)[2].partition("\n")[2] if has_box else text
    end = len(text.rstrip("#\n "))
    marks = [mark for mark in _HASHES.finditer(text) if re.search(r"\w", mark[1])]
    for mark in marks:
        is_value = _OPENS_WITH_VALUE.match(mark[1]) and (mark is marks[-1] or not _LETTER.search(mark[1]))
        if is_value or (mark.end() >= end and not has_box):
            yield mark[1]


def _after_phrase(after: str) -> str | None:
    if display := _DISPLAY.match(after):
        stated, rest = display[0], after[display.end() :]
    else:
        stated, *following = _SENTENCE_END.split(after, maxsplit=1)
        rest = "".join(following)
    if re.match(r"\s*+(?:or|plus|minus)\b", rest, re.IGNORECASE):  # the statement is not over
        return None
    if re.search(r"\d", rest):  # then the phrase may only have opened the working
        is_brief = len(stated) <= LONGEST_STATEMENT_IN_PASSING and not _STARTS_WORKING.search(stated)
        is_list_item = stated.strip() == "1" and _SENTENCE_END.match(after, len(stated)) and "\n2." in rest
        is_doubted = re.match(r"\s*+(?:maybe|perhaps|wait|but|no|actually)\b", rest, re.IGNORECASE)
        if not is_brief or is_list_item or is_doubted or stated.rstrip("* ").endswith((":", ",")):
            return None
    return stated.strip("* \t") or None
