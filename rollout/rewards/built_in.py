"""The built-in rewards. Apart from an environment's and a model's, each gives a response 1 or 0.

A response begins with whatever of it the prompt held, such as an opening <think>.
"""

import re
from collections.abc import Callable

from rollout.chat.calls import ToolCall
from rollout.chat.final_answers import FinalAnswer, read_final_answer, readings_of
from rollout.chat.replies import DEFAULT_FORMAT, ReplyFormat
from rollout.errors import RolloutError
from rollout.rewards.comparison import expected_number, same_math, same_number, same_text
from rollout.rewards.notation import SCALES, plain, without_text_commands
from rollout.rewards.references import Reference, acceptable_answers
from rollout.rewards.wording import is_disowned

_PLAIN_NUMBER = re.compile(r" ?-?\d{1,100}(?:\.\d{1,100})?")
_SCALE_IN_QUESTION = re.compile(
    rf"(?:\bin|\bhow many|\bnumber of|\d) ({'|'.join(SCALES)})s?\b", re.IGNORECASE
)
_BETWEEN_ITEMS = re.compile(r"(?:[,;]? (?:and|or) |;|,(?!\d{3}\b))(?![^(]{0,80}\))")  # outside brackets
_TAG = re.compile(r"</?[\w-]+>")
_GROUP_BRACKET = re.compile(r"\\.|\[(?>(?:\\.|[^\]\\])*)\]|(?P<open>\()|(?P<close>\)(?P<repeats>[*+{])?)")


def gsm8k(
    response: str, answer: Reference, reply_format: ReplyFormat = DEFAULT_FORMAT, question: str = ""
) -> float:
    """Whether the response's final number is the answer: a bare number, or one after GSM8K's ####."""
    if not response and isinstance(answer, str) and _PLAIN_NUMBER.fullmatch(answer.rpartition("####")[2]):
        return 0.0  # every row's answer is checked so as it loads, and most are this simple
    acceptable = [text for text in acceptable_answers(answer, is_list=True) if expected_number(text)]
    if not acceptable:
        raise RolloutError(
            f"The gsm8k reward needs an answer that is a number, or ends in '#### number': {answer!r}. "
            "For other answers, set reward=math or reward=exact."
        )
    return _grade(same_number, response, acceptable, reply_format, question)


def exact(
    response: str, answer: Reference, reply_format: ReplyFormat = DEFAULT_FORMAT, question: str = ""
) -> float:
    """Whether the two final answers are the same text or number, or the two make the same tool calls."""
    texts = []
    for expected in acceptable_answers(answer):
        calls = reply_format.graded_part(expected).calls
        if not (calls and all(isinstance(call, ToolCall) for call in calls)):
            texts.append(expected)
        elif reply_format.graded_part(response).calls == calls:
            return 1.0
    return _grade(same_text, response, texts, reply_format, question)


def math(
    response: str, answer: Reference, reply_format: ReplyFormat = DEFAULT_FORMAT, question: str = ""
) -> float:
    """Whether the two final answers are the same number, or formulas that are found to be equivalent."""
    acceptable = [text for text in acceptable_answers(answer) if read_final_answer(text).statements]
    if not acceptable:
        raise RolloutError(f"math-verify cannot read the answer {answer!r}.")
    return _grade(same_math, response, acceptable, reply_format, question)


def well_formed(response: str, pattern: str) -> float:
    """A wildcard never stands for a tag that the pattern names, so a second <answer> does not match."""
    spelled = re.sub(r"\\([/<>])", r"\1", pattern)
    repeatable = set(_TAG.findall(_repeated_groups(spelled)))
    if any(response.count(tag) > spelled.count(tag) for tag in set(_TAG.findall(spelled)) - repeatable):
        return 0.0
    return float(re.fullmatch(pattern, response.strip(), re.DOTALL) is not None)


AGAINST_ANSWER: dict[str, Callable[..., float]] = {"gsm8k": gsm8k, "math": math, "exact": exact}
MODELS = ("classifier", "judge")
GRADERS = (*AGAINST_ANSWER, "code")
"""These tell a right reply from a wrong one."""
BUILT_IN = (*GRADERS, "format", "environment", *MODELS)
INSTANT = ("gsm8k", "exact", "environment")
"""These take linear time, so they need no process that can be stopped."""


def final_answer(text: str) -> str:
    return ", ".join(read_final_answer(text).statements)


def _grade(
    same: Callable[[FinalAnswer, str], bool],
    response: str,
    acceptable: list[str],
    reply_format: ReplyFormat,
    question: str,
) -> float:
    def is_acceptable(final: FinalAnswer) -> bool:
        return any(same(final, expected) for expected in acceptable)

    for final in readings_of(response, reply_format):
        if (final.before or final.after) and is_disowned(final.before, final.after):
            continue
        if is_acceptable(final):
            return 1.0
        if len(acceptable) > 1:  # several of the acceptable answers are no worse than one
            items = _listed_items(final)
            if 1 < len(items) <= len(acceptable) and all(map(is_acceptable, items)):
                return 1.0
    # A question that counts in millions has 4 for its answer where a reply says 4 million.
    if scales := _SCALE_IN_QUESTION.findall(question):
        scale = re.compile(rf"\b(?:{'|'.join(set(scales))})s?\b", re.IGNORECASE)
        return _grade(
            same, scale.sub("", response), [scale.sub("", text) for text in acceptable], reply_format, ""
        )
    return 0.0


def _listed_items(final: FinalAnswer) -> list[FinalAnswer]:
    items = []
    for statement in final.statements:
        text = without_text_commands(plain(statement)).rstrip(".")
        text = re.split(r"\. |\n", text)[-1] if final.mark == "none" else text
        text = re.sub(r"\A(?:\[|\\?\{)([^][{}]*?)(?:\]|\\?\})\Z", r"\1", text)
        items += [item.strip() for item in _BETWEEN_ITEMS.split(text)]
    return [FinalAnswer([item], "sign", item) for item in items]


def _repeated_groups(pattern: str) -> str:
    groups, starts = [], []
    for token in _GROUP_BRACKET.finditer(pattern):
        if token["open"]:
            starts.append(token.end())
        elif token["close"] and starts:
            start = starts.pop()
            if token["repeats"]:
                groups.append(pattern[start : token.start()])
    return " ".join(groups)
