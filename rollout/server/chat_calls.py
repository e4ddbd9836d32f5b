"""A chat call and its reply, whichever API carries them."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from rollout.chat.calls import ToolCall
from rollout.chat.conversations import read_messages
from rollout.chat.reply_grammars import ReplyRules
from rollout.chat.templates import ChatFormat
from rollout.errors import RolloutError, prefixed_errors
from rollout.images.marks import images_in
from rollout.server.errors import ApiError
from rollout.server.limits import MAX_MESSAGES, require_few_values

Json = dict[str, Any]
ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True, kw_only=True, eq=False)
class ChatCall:
    model: str | None
    messages: list[Json]
    """As `template_messages` gives them."""
    has_prefill: bool = False
    """The last message is the start of the reply."""
    tools: list[Json] = field(default_factory=list)
    """In the shape of chat completions, with `strict` in the function. Empty if `tool_choice` is none."""
    tool_choice: ToolChoice = "auto"
    tool_name: str | None = None
    """The tool that is required, if the client named one."""
    parallel_tool_calls: bool = True
    output_schema: Json | None = None
    """The JSON schema of the reply's content."""
    sampling: Json = field(default_factory=dict)
    """The fields of SamplingParams that the client set."""
    stops_at_context: bool = False
    """A max_tokens that the context has no room for is lowered, and not refused."""
    thinking: bool | None = None
    effort: str | None = None
    unsupported: Json = field(default_factory=dict)
    """Settings of a model or its sampling that this server lacks, by name. They are refused."""
    template_options: Json = field(default_factory=dict)
    stream: bool = False
    with_logprobs: bool = False
    with_ids: bool = False
    parameter_names: dict[str, str] = field(default_factory=dict)
    """What the client's API calls these fields, where it differs."""

    def prompt_ids(self, chat: ChatFormat) -> list[int]:
        text = chat.prompt_text(self.messages, self.tools, self.has_prefill)
        return chat.encode(text, images_in(self.messages)).tolist()

    def reply_rules(self) -> ReplyRules | None:
        """None if the model may write anything."""
        must_call, name = self.tool_choice == "required", self.tool_name
        tools = [tool for tool in self.tools if name in (None, tool["function"]["name"])]
        if must_call and not tools:
            raise self.refusal("tool_choice", "It requires a tool that is not among the request's tools.")
        if self.has_prefill and (must_call or self.output_schema is not None):
            raise self.refusal("messages", "A reply that is begun cannot be held to a schema or to a call.")
        is_strict = any(tool["function"].get("strict") for tool in tools)
        if self.output_schema is None and not (
            must_call or is_strict or (tools and not self.parallel_tool_calls)
        ):
            return None
        return ReplyRules(self.output_schema, tools, must_call, self.parallel_tool_calls and name is None)

    def refusal(self, name: str, reason: str) -> ApiError:
        """Names a field as the client knows it."""
        name = self.parameter_names.get(name, name)
        return ApiError(400, f"{name}: {reason}", param=name.partition(".")[0])


@dataclass(frozen=True)
class ChatReply:
    """While it is sampled, its texts only grow. The rest comes at its end."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    """With the ids that the client gets."""
    finish_reason: str | None = None
    """stop, length or tool_calls."""
    token_ids: list[int] = field(default_factory=list)

    def as_message(self) -> Json:
        """As it is among the messages of a later call, if the client sends all of it back."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {
            name: value for name, value in optional.items() if value
        }


def template_messages(messages: list[Json]) -> list[Json]:
    """From messages in the shape of chat completions. A call's arguments may be JSON text or an object."""
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise RolloutError(
            f"A chat needs 1 to {MAX_MESSAGES} messages, with each tool result counted as one."
        )
    functions = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    unparsed = [function for function in functions if isinstance(function["arguments"], str)]
    require_few_values(function["arguments"].encode() for function in unparsed)  # JSON within the JSON
    for function in unparsed:
        try:
            function["arguments"] = json.loads(function["arguments"] or "{}")
        except (ValueError, RecursionError):
            raise RolloutError("The arguments of an earlier tool call are not valid JSON.") from None
    with prefixed_errors("The request "):
        return read_messages(messages)


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
