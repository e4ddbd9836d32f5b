"""OpenAI's Responses API, translated to a chat call and from its reply."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from rollout.server.blocks import CARRIED, Block, BlockWriter, add_message, carried_reasoning
from rollout.server.bodies import (
    Bookkeeping,
    Effort,
    Items,
    JsonSchema,
    Lenient,
    StreamOptions,
    Strict,
    Verbosity,
    given,
)
from rollout.server.chat_calls import ChatCall, Json, ToolChoice, template_messages
from rollout.server.errors import ApiError
from rollout.server.images import content_of
from rollout.server.limits import MAX_MESSAGES, MAX_TOOLS
from rollout.server.request_builder import GenerationRequest
from rollout.server.stored_responses import StoredResponses

PARAMETER_NAMES = {
    "output_schema": "text.format",
    "effort": "reasoning.effort",
    "verbosity": "text.verbosity",
}
ENCRYPTED_REASONING = "reasoning.encrypted_content"
LOGPROBS = "message.output_text.logprobs"
ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class TextPart(Lenient):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class ImagePart(Lenient):
    type: Literal["input_image"]
    url: str = Field(alias="image_url")


Parts = Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


def _joined(content: str | list[Any] | None, role: str = "assistant") -> Any:
    return content_of(content, role) if isinstance(content, list) else content or ""


class MessageItem(Lenient):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts

    def as_message(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": _joined(self.content, role)}


class ReasoningItem(Lenient):
    content: Items[TextPart] | None = None
    summary: Items[TextPart] | None = None
    encrypted_content: str | None = None

    def as_message(self) -> Json:
        text = _joined(self.content) or carried_reasoning(self.encrypted_content, "input")
        return {"role": "assistant", "reasoning_content": text or _joined(self.summary)}


class CallItem(Lenient):
    call_id: str
    name: str
    arguments: str

    def as_message(self) -> Json:
        call = {"id": self.call_id, "function": {"name": self.name, "arguments": self.arguments}}
        return {"role": "assistant", "tool_calls": [call]}


class ResultItem(Lenient):
    call_id: str
    output: str | Parts

    def as_message(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _joined(self.output, "tool")}


def _type_of(item: Any) -> str | None:
    return str(item.get("type") or "message") if isinstance(item, dict) else None


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")],
    Discriminator(_type_of),
]


class Tool(Strict):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    allowed_callers: Items[Literal["direct"]] | None = None
    defer_loading: Literal[False] | None = None

    def as_function(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": given(function | {"strict": self.strict})}


class NamedTool(Strict):
    type: Literal["function"]
    name: str


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]

    def output_schema(self) -> Json | None:
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.described()}[self.type]


class TextConfig(Strict):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningConfig(Strict):
    effort: Effort | None = None
    # The reasoning comes whole.
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class ResponsesBody(Bookkeeping):
    model: str | None = None
    input: str | Annotated[Items[InputItem], Field(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    include: Items[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None  # a prompt that is too long is refused under both
    max_tool_calls: int | None = None  # it counts only calls of built-in tools
    # Only at the values where they do nothing.
    background: Literal[False] | None = None
    top_logprobs: Literal[0] | None = None
    context_management: Annotated[list[Any], Field(max_length=0)] | None = None

    def history(self, stored: StoredResponses) -> list[Json]:
        """The chat without `instructions`, which a later response does not inherit."""
        messages = [] if self.previous_response_id is None else stored.messages(self.previous_response_id)
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input or ():
            add_message(messages, item.as_message())
        return messages

    def call(self, history: list[Json]) -> ChatCall:
        if LOGPROBS in (self.include or ()):
            raise ApiError(400, f"include: Only chat completions give {LOGPROBS}.", param="include")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for message in history:
            add_message(messages, message)
        choice, text = self.tool_choice or "auto", self.text or TextConfig()
        sampling = {
            "max_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
        }
        return ChatCall(
            model=self.model,
            messages=template_messages(messages),
            tools=[] if choice == "none" else [tool.as_function() for tool in self.tools or ()],
            tool_choice="required" if isinstance(choice, NamedTool) else choice,
            tool_name=choice.name if isinstance(choice, NamedTool) else None,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            output_schema=text.format.output_schema() if text.format else None,
            sampling=given(sampling | {"n": 1}),
            stops_at_context=True,
            effort=self.reasoning.effort if self.reasoning else None,
            unsupported={} if text.verbosity in (None, "medium") else {"verbosity": text.verbosity},
            stream=bool(self.stream),
            parameter_names=PARAMETER_NAMES,
        )


class ResponsesWriter(BlockWriter):
    def __init__(
        self,
        body: ResponsesBody,
        history: list[Json],
        stored: StoredResponses,
        request: GenerationRequest,
        model_name: str,
    ) -> None:
        super().__init__(request, model_name)
        self._body, self._history, self._stored = body, history, stored
        self._numbers = itertools.count()
        echoed = {"instructions", "previous_response_id", "tools", "tool_choice", "text", "reasoning"}
        echoed |= {"parallel_tool_calls", "max_output_tokens", "metadata"}
        self._head: Json = {
            "id": f"resp_{self.name}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "temperature": self.choice.params.temperature,
            "top_p": self.choice.params.top_p,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "error": None,
            "incomplete_details": None,
        } | body.model_dump(include=echoed, exclude_none=True, by_alias=True)

    def encoded(self, events: Iterable[Json]) -> str:
        return super().encoded(event | {"sequence_number": next(self._numbers)} for event in events)

    def started(self) -> Iterator[Json]:
        response = self._head | {"status": "in_progress", "output": []}
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def block_started(self, block: Block) -> Iterator[Json]:
        empty: Json = {} if block.call else {"content": []}
        item = self._item(block) | {"status": "in_progress"} | empty
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield _event(block, "content_part.added", part=_part(block))

    def block_grew(self, block: Block, text: str) -> Iterator[Json]:
        yield _event(block, f"{TEXT_EVENTS[block.kind]}.delta", delta=text)

    def block_ended(self, block: Block) -> Iterator[Json]:
        done = f"{TEXT_EVENTS[block.kind]}.done"
        if block.call:
            yield _event(block, done, name=block.call.name, arguments=block.text)
        else:
            yield _event(block, done, text=block.text)
            yield _event(block, "content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def finished(self) -> Iterator[Json]:
        reply = self.choice.reply
        if self._body.store is not False:
            self._stored.add(self._head["id"], [*self._history, reply.as_message()])
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": len(reply.token_ids),
            "output_tokens_details": {"reasoning_tokens": self.choice.reasoning_tokens()},
            "total_tokens": self.prompt_tokens + len(reply.token_ids),
        }
        response = self._head | {
            "status": "completed",
            "output": [*map(self._item, self.blocks)],
            "usage": usage,
        }
        if reply.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        yield {"type": f"response.{response['status']}", "response": response}

    def failed(self, error: ApiError) -> Json:
        """The event's own fields, and the object at which the `openai` client raises."""
        return error.body["error"] | error.body | {"type": "error"}

    def answer(self, last_event: Json) -> Json:
        return last_event["response"]

    def _item(self, block: Block) -> Json:
        item: Json = {"id": _item_id(block), "status": "completed"}
        if call := block.call:
            return item | {
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": block.text,
            }
        item["content"] = [_part(block)]
        if block.kind == "text":
            status = "incomplete" if self.choice.reply.finish_reason == "length" else "completed"
            return item | {"type": "message", "role": "assistant", "status": status}
        if ENCRYPTED_REASONING in (self._body.include or ()):
            item["encrypted_content"] = CARRIED + block.text
        return item | {"type": "reasoning", "summary": []}


def _item_id(block: Block) -> str:
    return f"{ID_PREFIXES[block.kind]}_{block.name}"


def _part(block: Block) -> Json:
    part: Json = {"type": TEXT_EVENTS[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "text" else part


def _event(block: Block, kind: str, **fields: Any) -> Json:
    event = {"type": f"response.{kind}", "item_id": _item_id(block), "output_index": block.index, **fields}
    if kind.startswith("output_text"):
        event["logprobs"] = []
    return event if block.call else event | {"content_index": 0}
