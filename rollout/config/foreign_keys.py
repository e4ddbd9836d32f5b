"""What a veRL or TRL key is here. The table of docs/migrating.md is the one source of that."""

import re
from fnmatch import fnmatchcase
from functools import cache

from rollout.types import SHIPPED

PAGE = SHIPPED / "docs/migrating.md"
VERL_PREFIX = "actor_rollout_ref."


def foreign_answer(key: str) -> str:
    """Empty if the key is neither veRL's nor TRL's."""
    name = key.removeprefix(VERL_PREFIX)
    for patterns, answer in _rows():
        for trainer, own in patterns.items():
            if any(fnmatchcase(name, pattern) for pattern in own):
                return f"From {trainer}: {answer}."
    return ""


@cache
def _rows() -> list[tuple[dict[str, list[str]], str]]:
    table = PAGE.read_text().partition("| veRL | TRL | Here |\n")[2].splitlines()[1:]
    rows = []
    for verl, trl, here in (line.split("|")[1:-1] for line in table):
        patterns = {"veRL": re.findall("`(.+?)`", verl), "TRL": re.findall("`(.+?)`", trl)}
        rows.append((patterns, re.sub(r"\[(.+?)\]\((.+?)\)", r"\1 (docs/\2)", here).replace("`", "").strip()))
    return rows
