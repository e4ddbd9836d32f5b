"""Writes grammars in llguidance's dialect of Lark, the one form in which they are compiled."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rollout.errors import RolloutError

# Without a bound, a model that may not write what it wants often writes white space until its last token.
JSON_SPACE = r"[ \t\r\n]{1,32}"
ANY_TEXT = "/(?s:.*)/"


def json_grammar(schema: Any) -> str:
    return f"start: {json_rule(schema)}"


def json_rule(schema: Any, lenient: bool = False) -> str:
    """With `lenient`, keywords that cannot be enforced are passed over, and not refused."""
    if schema is not True and not isinstance(schema, Mapping):
        raise RolloutError(f"A JSON schema must be an object, not a {type(schema).__name__}.")
    options = {"whitespace_pattern": JSON_SPACE, "lenient": lenient}
    try:
        written = json.dumps({**({} if schema is True else schema), "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RolloutError(f"The schema cannot be written as JSON: {error}.") from None
    return f"%json {written}"


def moved(schema: Any, pointer: str) -> Any:
    """With its references changed for its new place within another schema."""
    return json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "#{pointer}'))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """A grammar that is being written.

    llguidance's lexer is greedy and never goes back, so text of any length must share a terminal with the
    mark that ends it. A special token cannot be in a terminal, but no text can run into one.
    """

    def __init__(self, specials: Mapping[str, int]) -> None:
        self._specials = specials
        self._special = re.compile(
            "|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)"
        )
        self._names: dict[tuple[str, str], str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for (_, body), name in self._names.items())])

    def rule(self, *alternatives: str) -> str:
        return self._name("rule", " | ".join(alternatives))

    def terminal(self, body: str) -> str:
        return self._name("TERMINAL", body)

    def json(self, schema: Any, lenient: bool = False) -> str:
        return self.rule(json_rule(schema, lenient))

    def mark(self, text: str, after: str = "", spell: Callable[[str], str] = literal) -> str:
        """`text` with its special tokens as such, `after` an expression of terminals."""
        first, *others = self._special.split(text)
        opening = " ".join(filter(None, [after and f"({after})", first and spell(first)]))
        symbols = [self.terminal(opening)] if opening else []
        for special, plain in zip(self._special.findall(text), others, strict=True):
            symbols += [f"<[{self._specials[special]}]>", *([self.terminal(spell(plain))] if plain else [])]
        return " ".join(symbols)

    def _name(self, kind: str, body: str) -> str:
        return self._names.setdefault((kind, body), f"{kind}_{len(self._names)}")


def any_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"


def text_without(marks: Iterable[str]) -> str:
    return f"({ANY_TEXT} & ~({ANY_TEXT} {any_of(marks)} {ANY_TEXT}))"
