"""gpt-oss's format, harmony: a reply is several messages, each with a channel and perhaps a recipient."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rollout.chat.calls import DECODER, BrokenCall, Calls, Schemas, ToolCall, not_json
from rollout.chat.histories import Messages
from rollout.chat.replies import Reply, ReplyFormat, graded_part, without_unfinished

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"
FUNCTIONS = "functions."

_HEADER_OPENERS = (START, CHANNEL, CONSTRAIN, MESSAGE, "to=")
_BOUNDARIES = (END, CALL, RETURN, START, CHANNEL)
_BOUNDARY = re.compile("|".join(map(re.escape, _BOUNDARIES)))
_AUTHOR = re.compile(r"\s*+(?:<\|start\|>\s*+(?!to=)([^\s<]++))?")
_CHANNEL = re.compile(r"<\|channel\|>\s*+(\w*+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]++)")


@dataclass(frozen=True)
class _Part:
    """One message of a reply."""

    header: str
    body: str

    @property
    def recipient(self) -> str | None:
        found = _RECIPIENT.search(self.header)
        return found[1] if found else None

    @property
    def is_reasoning(self) -> bool:
        """So is a channel that we do not know, and a message that the model wrote in another's name."""
        author = _AUTHOR.match(self.header)
        if author and author[1] not in (None, "assistant"):
            return True
        return any(channel not in ("final", "commentary") for channel in _CHANNEL.findall(self.header))

    @property
    def is_call(self) -> bool:
        return self.recipient not in (None, "assistant", "user", "all")


@dataclass(frozen=True)
class Harmony(ReplyFormat):
    # <|call|> and <|return|> end a sample, and are left out of its text like any other EOS.
    MARKS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    TURN_ENDS = (END, CALL, RETURN)

    thought_tags: tuple[tuple[str, str], ...] = ((ANALYSIS, END),)

    def split(self, text: str, tools: Schemas, opened: str = "", is_whole: bool = True) -> Reply:
        reasoning: list[str] = []
        content: list[str] = []
        calls: Calls = []
        for part in _parts(opened + text, is_whole):
            shown = part.body
            if part.is_call:
                if not is_whole:
                    break
                if tools:
                    calls.append(_read_call(part))
                    if isinstance(calls[-1], ToolCall):
                        continue
                shown = f"to={part.recipient} {part.body}"
            (reasoning if part.is_reasoning else content).append(shown)
        return Reply(_joined(reasoning), _joined(content), calls)

    def graded_part(self, text: str) -> Reply:
        parts = list(_parts(text, is_whole=True))
        said = [part for part in parts if not part.is_call]
        # A prompt may have asked for <think> or <tool_call> inside the final message.
        final = graded_part(_joined([part.body for part in said if not part.is_reasoning]))
        calls = [_read_call(part) for part in parts if part.is_call]
        reasoning = _joined([part.body for part in said if part.is_reasoning])
        return Reply(reasoning, final.content, calls + final.calls)

    def template_messages(self, messages: Messages) -> Messages:
        """Beside a call, the template writes thinking or content as analysis, and refuses to have both."""
        return [
            {
                **each,
                "content": "",
                "thinking": _joined([each.get("thinking") or "", each.get("content") or ""]),
            }
            if each.get("tool_calls")
            else each
            for each in messages
        ]

    def template_tools(self, tools: Schemas) -> Schemas:
        """The template fails on a tool without a description."""
        return [
            {
                **tool,
                "function": {**tool["function"], "description": tool["function"].get("description") or ""},
            }
            for tool in tools
        ]


def _parts(text: str, is_whole: bool) -> Iterator[_Part]:
    """The prompt ends within the first header, or after it if it began the reply. Then there is none."""
    if not is_whole:
        text = without_unfinished(text, _BOUNDARIES)
    opening = text.lstrip()
    if not is_whole and any(opener.startswith(opening) for opener in _HEADER_OPENERS):
        return
    position, has_header = 0, opening.startswith(_HEADER_OPENERS)
    while position < len(text):
        header = ""
        if has_header:
            header_end = text.find(MESSAGE, position)
            if header_end < 0:
                return
            header, position = text[position:header_end], header_end + len(MESSAGE)
        boundary = _BOUNDARY.search(text, position)
        end = boundary.start() if boundary else len(text)
        yield _Part(header, text[position:end])
        # A header's own mark also ends the message before it, where the model left out <|end|>.
        position = boundary.end() if boundary and boundary[0] not in (START, CHANNEL) else end
        has_header = True


def _read_call(part: _Part) -> ToolCall | BrokenCall:
    recipient = part.recipient or ""
    name = recipient.removeprefix(FUNCTIONS)
    if name == recipient or not name:  # such as the built-in browser and python, which we do not run
        return BrokenCall(f"a tool call must go to {FUNCTIONS}NAME, unlike {recipient[:100]!r}", name)
    try:
        arguments = DECODER.decode(part.body.strip() or "{}")
    except (ValueError, RecursionError) as error:
        return replace(not_json(error), name=name)
    if not isinstance(arguments, dict):
        return BrokenCall("a tool call's arguments must be a JSON object", name)
    return ToolCall(name, arguments)


def _joined(texts: list[str]) -> str:
    return "\n\n".join(filter(None, map(str.strip, texts)))
