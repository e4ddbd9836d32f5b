"""Tries the built-in rewards on the rows' own answers, to find rows that no reply could earn."""

import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence

from rollout.chat.final_answers import ANSWER, END_ANSWER, read_final_answer
from rollout.data.examples import Example
from rollout.errors import RolloutError
from rollout.rewards.built_in import AGAINST_ANSWER, final_answer
from rollout.rewards.comparison import is_only_text_to_math
from rollout.rewards.notation import without_text_commands
from rollout.rewards.references import Reference, acceptable_answers, reference_of

MOST_ANSWERS = 20_000
MOST_EXAMPLES = 3
MOST_WORDS_TO_MATCH = 4
Trial = Callable[[list[Reference]], Mapping[Reference, str | None]]
"""Gives `why_unearnable` for as many answers as it has time for."""

_quoting = reprlib.Repr()
_quoting.maxstring = 80


def why_unearnable(reward: str, answer: Reference) -> str | None:
    """None if a right reply earns it. Under `math` this can take any time, as scoring can."""
    check = AGAINST_ANSWER[reward]
    acceptable = acceptable_answers(answer, is_list=reward == "gsm8k")
    if all(text.strip() in ("", "[]", '[""]') for text in acceptable):
        return "it is empty"
    try:
        earned = [
            text for text in acceptable if check(text, answer) or check(ANSWER + text + END_ANSWER, answer)
        ]
    except RolloutError:
        return "it is not a number" if reward == "gsm8k" else "it states no answer"
    if not earned:
        return "the answer itself scores 0"
    if reward == "math" and all(map(_must_be_copied, earned)):
        return "it is neither a formula that can be read nor a few words, so only a copy of it would score"
    return None


def why_too_long(answer: Reference, count_tokens: Callable[[str], int], max_tokens: int) -> str | None:
    """For `exact`, under which a reply must spell the answer out."""
    finals = map(read_final_answer, acceptable_answers(answer))
    texts = [", ".join(final.statements) if final.mark == "sign" else final.content for final in finals]
    # A token is at least a byte, which saves counting those of most answers.
    if any(
        len(text.encode(errors="replace")) <= max_tokens or count_tokens(text) <= max_tokens for text in texts
    ):
        return None
    return f"it is longer than sampling.max_tokens={max_tokens}"


def unearnable_notes(reward: str, examples: Iterable[Example], trial: Trial) -> list[str]:
    rows: dict[Reference, list[Example]] = {}
    total = 0
    for example in examples:
        total += 1
        reference = reference_of(example)
        if reference in rows or len(rows) < MOST_ANSWERS:
            rows.setdefault(reference, []).append(example)
    reasons = trial(list(rows))
    tried = sum(len(rows[reference]) for reference in reasons)
    failed = [(rows[reference], reason) for reference, reason in reasons.items() if reason]
    notes = []
    if tried < total:
        notes.append(
            f"The reward {reward} was tried on the answers of only {tried} of {total} rows, to save time"
        )
    if failed:
        count = sum(len(group) for group, _ in failed)
        notes.append(f"No reply could earn the reward {reward} on {count} of {tried} rows. {_some(failed)}")
    return notes


def _some(failed: Sequence[tuple[list[Example], str]]) -> str:
    return " ".join(
        f"{group[0].origin} has the answer {_quoting.repr(group[0].answer)}: {reason}."
        for group, reason in failed[:MOST_EXAMPLES]
    )


def _must_be_copied(answer: str) -> bool:
    stated = final_answer(answer)
    words = without_text_commands(stated).split()
    is_a_few_words = len(words) <= MOST_WORDS_TO_MATCH and not re.search(r"[\\{}^]", "".join(words))
    return not is_a_few_words and is_only_text_to_math(answer)
