"""Puts together a question whose passage or choices are in columns of their own."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from rollout.chat.conversations import unflattened
from rollout.data.cells import answer_text
from rollout.data.columns import PASSAGE_KEYS
from rollout.errors import RolloutError


def whole_question(question: str, answer: Any, parts: Mapping[str, Any]) -> tuple[str, Any, list[str]]:
    """The question, its answer, and the keys of those parts that the question now holds."""
    used: list[str] = []
    has_choices = False
    for key, value in parts.items():
        if key in PASSAGE_KEYS:
            if isinstance(value, str):
                used.append(key)
                question = question if value.strip() in question else f"{value.strip()}\n\n{question}"
        elif not has_choices and (choices := _read_choices(stored := unflattened(value))):
            used.append(key)
            has_choices = True
            if not _are_numbers(stored):  # else a number as the answer is one of them
                answer = _as_label(answer, choices, key)
            question = _with_choices(question, choices, answer_text(answer))
    return question, answer, used


def _read_choices(stored: Any) -> dict[str, str]:
    """By label, from a list, from ARC's lists of labels and texts, or from {"A": ..., "B": ...}."""
    if isinstance(stored, dict) and stored.keys() == {"label", "text"}:
        labels, texts = stored["label"], stored["text"]
    elif isinstance(stored, dict) and all(len(str(label)) == 1 for label in stored):
        labels = [label for label in stored if stored[label] is not None]  # Parquet adds other rows' labels
        texts = [stored[label] for label in labels]
    elif isinstance(stored, list):
        labels, texts = list(ascii_uppercase[: len(stored)]), stored
    else:
        return {}
    if not (isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts)):
        return {}
    # numpy prints a list without commas, and Python reads that as one text.
    if len(texts) < 2 or not all(isinstance(text, str | int | float) for text in texts):
        return {}
    return {str(label): answer_text(text) or "" for label, text in zip(labels, texts, strict=True)}


def _are_numbers(stored: Any) -> bool:
    return all(isinstance(choice, int | float) for choice in stored)


def _as_label(answer: Any, choices: Mapping[str, str], key: str) -> Any:
    """An integer counts the choices from 0, as in MMLU. A file that counts from 1 runs past the last."""
    text = answer_text(answer) or ""
    if not text.isdecimal() or text in choices:
        return answer
    is_integer = isinstance(answer, int | float)
    if is_integer and answer < len(choices):
        return list(choices)[int(answer)]
    if is_integer or text not in choices.values():
        raise RolloutError(
            f"has {len(choices)} {key} and the answer {text}, which does not say for sure which is right. "
            "Store its letter, its text as a string, or its place from 0 as an integer. If that column is "
            f"not meant for the model, set data.ignore_columns=[{key}]."
        )
    return answer


def _with_choices(question: str, choices: Mapping[str, str], answer: str | None) -> str:
    """Labels are left off if the answer is a choice's text, since a reply would then be graded on that."""
    is_labelled = all(_begins_with(text, label) for label, text in choices.items())
    lines = [text if is_labelled else f"{label}. {text}" for label, text in choices.items()]
    if answer in choices.values() and answer not in choices:
        lines = [f"- {text}" for text in choices.values()]
    spellings = ("{}. {}", "{}) {}", "{}: {}", "{}.{}", "{}){}")
    is_listed = all(line in question for line in lines) or any(
        all(spelling.format(*choice) in question for choice in choices.items()) for spelling in spellings
    )
    return question if is_listed else "\n".join([question, "", *lines])


def _begins_with(text: str, label: str) -> bool:
    return text.startswith((f"{label}.", f"{label})", f"{label}:", f"({label})"))
