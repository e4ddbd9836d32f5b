"""The grammar of a reply whose content or tool calls must fit schemas, in the model's own format."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollout.chat import harmony
from rollout.chat.call_layouts import CallLayout, call_layouts
from rollout.chat.calls import END_CALL, PYTHON_TAG, Schemas
from rollout.chat.tagged_arguments import TaggedArguments
from rollout.chat.templates import ChatFormat
from rollout.errors import RolloutError, prefixed_errors
from rollout.grammar.check import require_compilable
from rollout.grammar.lark import ANY_TEXT, Rules, any_of, literal, moved, text_without

SPACE = r"/[ \t\r\n]{0,8}/"
_NAME = re.compile(r"[\w.-]+")
_LOOSE_PARTS = re.compile(r"(\s+|[{}]|call0000[01])")
_LOOSE = {brace: f'{SPACE} "{brace}" {SPACE}' for brace in "{}"}
_LOOSE |= dict.fromkeys(("call00000", "call00001"), "/[a-zA-Z0-9]{9}/")  # the probes' ids
_PROMPT_END_TOKENS = 32


@dataclass(frozen=True)
class ReplyRules:
    schema: Mapping[str, Any] | None = None
    """Of the content. None is any text."""
    tools: Schemas = ()
    """Those that may be called."""
    must_call: bool = False
    may_call_several: bool = True


@dataclass(frozen=True)
class _Tool:
    name: str
    schema: dict[str, Any]
    is_strict: bool

    @classmethod
    def of(cls, function: Mapping[str, Any]) -> "_Tool":
        if not _NAME.fullmatch(name := function["name"]):
            raise RolloutError(f"A tool's name must be letters, digits, _, . and -, unlike {name[:100]!r}.")
        schema = function.get("parameters") or {"additionalProperties": False}
        return cls(name, {**schema, "type": "object"}, bool(function.get("strict")))


def reply_grammar(chat: ChatFormat, prompt_ids: Sequence[int], wanted: ReplyRules) -> str:
    """It has been compiled, so the engine will take it."""
    writer = _Writer(chat, wanted)
    is_harmony = isinstance(chat.reply_format, harmony.Harmony)
    grammar = writer.rules.grammar((writer.harmony_reply if is_harmony else writer.reply)(prompt_ids))
    require_compilable(grammar)
    chat.codec.grammars.compile(grammar)
    return grammar


class _Writer:
    def __init__(self, chat: ChatFormat, wanted: ReplyRules) -> None:
        self._chat, self._format, self._wanted = chat, chat.reply_format, wanted
        self._tools = [_Tool.of(tool["function"]) for tool in wanted.tools]
        self._is_free = wanted.schema is None and not wanted.must_call
        self.rules = Rules(chat.codec.grammars.specials)

    def reply(self, prompt_ids: Sequence[int]) -> str:
        rules, wanted = self.rules, self._wanted
        layouts = call_layouts(self._chat.traits) if self._tools else []
        if layouts and layouts[0].tags:
            self._require_sound_schemas()
        text = self._free_text() if self._is_free else ""
        ways = []
        if not wanted.must_call:
            opener, closer = self._format.answer_tags
            content = text or f"{rules.terminal(SPACE)} {rules.json(wanted.schema)}"
            parts = [
                opener and f"({rules.mark(opener, SPACE)})?",
                content,
                closer and f"({rules.mark(closer)})?",
            ]
            ways.append(" ".join(filter(None, parts)))
        if layouts and layouts[0].is_bare and wanted.schema is not None and not wanted.must_call:
            ways += [
                f"{rules.terminal(SPACE)} {self._call_as_json(tool, layouts[0])}" for tool in self._tools
            ]
        else:
            for layout in layouts if wanted.may_call_several else layouts[:1]:
                ways.append(self._calls(layout, text))
        return f"{self._thought(prompt_ids)} {rules.rule(*ways)}"

    def harmony_reply(self, prompt_ids: Sequence[int]) -> str:
        """Its template shows one of the two headers that the model writes for a call."""
        rules, wanted = self.rules, self._wanted
        text = rules.terminal(text_without([*self._format.MARKS, *self._format.TURN_ENDS]))
        rest = rules.mark(f"{harmony.END}{harmony.START}assistant", after=text)
        commentary, final = f"{harmony.CHANNEL}commentary", f"{harmony.CHANNEL}final"
        kinds = [
            harmony.MESSAGE,
            *(f"{mark}json{harmony.MESSAGE}" for mark in (" ", f" {harmony.CONSTRAIN}")),
        ]
        ways = []
        for tool in self._tools:
            recipient = f" to={harmony.FUNCTIONS}{tool.name}"
            headers = [
                head + kind for head in (commentary + recipient, recipient + commentary) for kind in kinds
            ]
            ways.append(f"{rules.rule(*map(rules.mark, headers))} {self._arguments(tool, None)}")
        if not wanted.must_call:
            content = text if self._is_free else rules.json(wanted.schema)
            ways.append(f"{rules.rule(*(rules.mark(final + kind) for kind in kinds))} {content}")
        thought = (
            rest if self._chat.opened_thought(prompt_ids) else f"({rules.mark(harmony.ANALYSIS)} {rest})?"
        )
        preamble = f"({rules.mark(commentary + harmony.MESSAGE)} {rest})?" if self._is_free else ""
        return f"{thought} {preamble} {rules.rule(*ways)}"

    def _thought(self, prompt_ids: Sequence[int]) -> str:
        rules, codec, tags = self.rules, self._chat.codec, dict(self._format.thought_tags)

        def rest(start: str) -> str:
            return rules.mark(tags[start], after=text_without([tags[start]]))

        if opened := self._chat.opened_thought(prompt_ids):
            return rest(opened)
        if codec.vocabulary.decode(prompt_ids[-_PROMPT_END_TOKENS:]).rstrip().endswith(tuple(tags.values())):
            return ""  # the template has switched thinking off
        thoughts = [
            f"{rules.mark(start, after=SPACE)} {rest(start)}"
            for start, end in tags.items()
            if self._is_free or end in codec.template_source or codec.token_id(end) is not None
        ]
        return f"{rules.rule(*thoughts)}?" if thoughts else ""

    def _free_text(self) -> str:
        """Any text that would not be read as a thought or a call."""
        names = any_of(tool.name for tool in self._tools)
        thought = rf"/\s*/ {any_of(start for start, _ in self._format.thought_tags)}"
        named = rf'(/"name"\s*:\s*"/ {names} "\"" | {names} "(")'
        bare_call = rf"/\s*(```\w*\s*)?[\[{{]/ {ANY_TEXT} {named}"
        return self.rules.terminal(
            f"{text_without(self._format.call_openers)} & ~(({thought} | {bare_call}) {ANY_TEXT})"
        )

    def _calls(self, layout: CallLayout, text: str) -> str:
        """They may follow the free `text`, if there is any and a mark opens them."""
        rules, spell = self.rules, literal if layout.tags else _loosely

        def call(before: str = "") -> str:
            heads = (rules.mark(before + tool.name + layout.after_name, spell=spell) for tool in self._tools)
            return rules.rule(*(f"{head} {each}" for head, each in zip(heads, arguments, strict=True)))

        arguments = [self._arguments(tool, layout) for tool in self._tools]
        if not layout.is_bare:
            first = f"{rules.mark(layout.before, text or SPACE, spell)} {call()}"
        else:  # with the name in it, its first terminal outlasts free text that begins like it
            first = call(f" {layout.before}")
            if PYTHON_TAG in self._chat.codec.grammars.specials:
                first = f"{rules.mark(PYTHON_TAG)}? {first}"
        more = ""
        if layout.between and self._wanted.may_call_several:
            more = f"({rules.mark(layout.between, spell=spell)} {call()})*"
        return f"{first} {more} {rules.mark(layout.after, spell=spell)}"

    def _arguments(self, tool: _Tool, layout: CallLayout | None) -> str:
        if layout is None or layout.tags is None:
            return self.rules.json(tool.schema, lenient=not tool.is_strict)
        marks = [*self._format.call_openers, END_CALL]
        with prefixed_errors(f"The tool {tool.name[:100]} cannot be constrained. "):
            return TaggedArguments(self.rules, layout.tags, marks, tool.schema, tool.is_strict).sequence()

    def _require_sound_schemas(self) -> None:
        rules = Rules({})
        schemas = [rules.json(tool.schema, lenient=not tool.is_strict) for tool in self._tools]
        require_compilable(rules.grammar(" | ".join(schemas)))

    def _call_as_json(self, tool: _Tool, layout: CallLayout) -> str:
        """Beside content in JSON, which begins alike, a bare call must be cut into the same lexemes."""
        [key] = re.findall(r"\w+", layout.after_name)
        fields = {"name": {"const": tool.name}, key: moved(tool.schema, f"/properties/{key}")}
        call = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
        return self.rules.json(call, lenient=not tool.is_strict)


def _loosely(text: str) -> str:
    """The text around JSON, with the model's own choice of spaces and of a call's id."""
    parts = filter(None, _LOOSE_PARTS.split(text))
    return " ".join(SPACE if part.isspace() else _LOOSE.get(part, literal(part)) for part in parts)
