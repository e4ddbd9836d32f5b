"""The grammar of arguments that stand between tags, as Qwen3.5's, GLM's and DeepSeek's do.

A string has no quotes there, so llguidance cannot make it from its schema. Any other value is JSON.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rollout.chat.call_layouts import ArgumentTags
from rollout.chat.calls import types_of
from rollout.errors import RolloutError
from rollout.grammar.lark import ANY_TEXT, Rules, any_of, moved, text_without

MOST_BRANCHES = 256  # of one parameter's schema
_ALL_TYPES = {"string", "integer", "number", "boolean", "null", "array", "object"}
# These would restrict an object of arguments, or a string, in ways that are not written here.
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_NOT_FOR_OBJECT = _COMBINING | {"const", "enum", "patternProperties", "minProperties", "maxProperties"}
_FOR_STRING = _COMBINING | {"type", "const", "enum", "pattern", "minLength", "maxLength", "format"}

Schema = Mapping[str, Any]


class TaggedArguments:
    def __init__(
        self, rules: Rules, tags: ArgumentTags, marks: list[str], schema: Schema, is_strict: bool
    ) -> None:
        """`schema` has been compiled, and so is well formed. No string may hold one of the `marks`."""
        self._rules, self._tags, self._schema, self._is_strict = rules, tags, schema, is_strict
        self._text = rules.terminal(text_without([*marks, tags.before_key.strip(), tags.after_value.strip()]))

    def sequence(self) -> str:
        """In the schema's order, and with no argument that it does not name."""
        self._refuse(_NOT_FOR_OBJECT & self._schema.keys())
        required = self._schema.get("required", [])
        named = dict(self._schema.get("properties", {}))
        named |= {key: self._schema.get("additionalProperties", True) for key in required if key not in named}
        return " ".join(
            self._argument(key, {} if schema is True else schema) + ("" if key in required else "?")
            for key, schema in named.items()
            if schema is not False
        )

    def _argument(self, key: str, schema: Schema) -> str:
        rules, tags, branches = self._rules, self._tags, list(self._branches(schema))
        ways = []
        if strings := [self._string(branch) for branch in branches if "string" in self._types(branch)]:
            value = rules.mark(tags.after_value, after=" | ".join(strings))
            ways.append(f"{rules.mark(tags.before_key + key + tags.before_text)} {value}")
        if others := sorted({name for branch in branches for name in self._types(branch)} - {"string"}):
            value = f"{self._json(schema, others)} {rules.mark(tags.after_value)}"
            ways.append(f"{rules.mark(tags.before_key + key + tags.before_json)} {value}")
        if not ways:
            raise RolloutError(f"No value fits its parameter {key[:100]!r}.")
        return rules.rule(*ways)

    def _types(self, branch: Schema) -> set[str]:
        types = _ALL_TYPES
        for key in {"type", "enum", "allOf"} & branch.keys():
            types = types & (types_of({key: branch[key]}, self._schema) or types)
        return types

    def _json(self, schema: Schema, types: list[str]) -> str:
        own: dict[str, Any] = {"type": types, "allOf": [moved(schema, "/$defs/tool")]}
        if "$ref" in json.dumps(schema):
            own["$defs"] = {"tool": moved(self._schema, "/$defs/tool")}
        return self._rules.json(own, lenient=not self._is_strict)

    def _string(self, branch: Schema) -> str:
        self._refuse({"format", "allOf"} & branch.keys())
        conditions = [self._text]
        if "enum" in branch:
            conditions.append(any_of(each for each in branch["enum"] if isinstance(each, str)))
        if "minLength" in branch or "maxLength" in branch:
            conditions.append(f"/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/")
        if "pattern" in branch and self._is_strict:
            conditions.append(_searched(branch["pattern"]))
        return f"({' & '.join(conditions)})"

    def _branches(self, schema: Schema) -> Iterator[Schema]:
        """With references and alternatives unfolded."""
        waiting = [schema]
        for _ in range(MOST_BRANCHES):
            if not waiting:
                return
            outer = dict(waiting.pop())
            if "$ref" in outer:
                inner = [self._referred(outer.pop("$ref"))]
            elif len(outer.get("allOf", ())) == 1:
                inner = outer.pop("allOf")
            elif not (inner := outer.pop("anyOf", None) or outer.pop("oneOf", None)):
                yield outer | ({"enum": [outer["const"]]} if "const" in outer else {})
            schemas: list[Any] = [{} if each is True else each for each in inner or () if each is not False]
            for each in schemas:
                self._refuse(
                    {key for key in _FOR_STRING & each.keys() & outer.keys() if each[key] != outer[key]}
                )
                waiting.append(outer | each)
        raise RolloutError(
            f"One of its parameters has more than {MOST_BRANCHES} alternatives and references."
        )

    def _referred(self, reference: str) -> Any:
        root, *path = reference.split("/")
        found: Any = self._schema if root == "#" else None
        for key in path:
            found = found.get(key) if isinstance(found, Mapping) else None
        if not isinstance(found, Mapping | bool):
            raise RolloutError(
                f"Its reference {reference[:100]!r} must be a path of keys, such as #/$defs/NAME."
            )
        return found

    def _refuse(self, keywords: set[str]) -> None:
        if keywords and self._is_strict:
            raise RolloutError(
                f"This model writes arguments between tags, where its {min(keywords)} cannot be enforced."
            )


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and a terminal must match all of it."""
    pieces = re.findall(r"\\.|.", pattern, re.DOTALL)
    starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
    escapes = {"/": r"\/", "\n": r"\n"}
    inner = "".join(escapes.get(piece, piece) for piece in pieces[starts : len(pieces) - ends])
    return f"({'' if starts else ANY_TEXT} /(?:{inner})/ {'' if ends else ANY_TEXT})"
