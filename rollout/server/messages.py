"""Anthropic's Messages API, translated to a chat call and from its reply."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from rollout.server.blocks import CARRIED, Block, BlockWriter, add_message, carried_reasoning
from rollout.server.bodies import Effort, Items, Lenient, Strict, TextPart, given
from rollout.server.chat_calls import ChatCall, Json, ToolChoice, template_messages
from rollout.server.errors import ApiError
from rollout.server.images import content_of
from rollout.server.limits import MAX_MESSAGES, MAX_TOOLS
from rollout.server.request_builder import GenerationRequest

# Claude Code's first system block. It is no instruction, and its changing hash would defeat the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header:"
TOOL_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
PARAMETER_NAMES = {
    "output_schema": "output_config.format",
    "effort": "output_config.effort",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}


def _joined(content: str | list[Any] | None, role: str) -> Any:
    return content_of(content, role, "\n\n") if isinstance(content, list) else content or ""


class ImageSource(Lenient):
    type: Literal["base64"]
    data: str


class ImageBlock(Lenient):
    type: Literal["image"]
    source: ImageSource

    @property
    def url(self) -> str:
        return f"data:;base64,{self.source.data}"


class ThinkingBlock(Lenient):
    type: Literal["thinking"]
    thinking: str
    signature: str | None = None

    def as_message(self) -> Json:
        reasoning = self.thinking or carried_reasoning(self.signature, "messages")
        return {"role": "assistant", "reasoning_content": reasoning}


class ToolUse(Lenient):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def as_message(self) -> Json:
        call = {"id": self.id, "function": {"name": self.name, "arguments": self.input}}
        return {"role": "assistant", "tool_calls": [call]}


class ToolResult(Lenient):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[TextPart | ImageBlock, Field(discriminator="type")]] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None

    def as_message(self) -> Json:
        content = _joined(self.content, "tool")
        if self.is_error or self.status == "failed":  # templates have no other place for it
            if isinstance(content, list):
                content = [{"type": "text", "text": "Error: "}, *content]
            elif not content.lower().startswith("error"):
                content = f"Error: {content}"
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class Turn(Lenient):
    role: Literal["user", "assistant", "system"]
    content: (
        str
        | Items[
            Annotated[
                TextPart | ImageBlock | ThinkingBlock | ToolUse | ToolResult, Field(discriminator="type")
            ]
        ]
    )

    def as_messages(self) -> Iterator[Json]:
        """Results come before the turn's text, since templates want them right after their calls."""
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        parts = [block for block in self.content if isinstance(block, TextPart | ImageBlock)]
        yield from (each.as_message() for each in self.content if not isinstance(each, TextPart | ImageBlock))
        if parts or not self.content:
            separator = "" if self.role == "assistant" else "\n\n"
            yield {"role": self.role, "content": content_of(parts, self.role, separator)}


class Tool(Strict):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: Items[Json] | None = None
    strict: bool | None = None
    # These change no result.
    cache_control: Json | None = None
    eager_input_streaming: bool | None = None
    allowed_callers: Items[Literal["direct"]] | None = None
    defer_loading: Literal[False] | None = None

    def as_function(self) -> Json:
        description = self.description
        if self.input_examples:  # not every template prints a key of their own
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\n\nExamples of input: {examples}".lstrip()
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {"type": "function", "function": given(function | {"strict": self.strict})}


class Choosing(Strict):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Strict):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Strict):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Strict):
    effort: Effort | None = None
    format: OutputFormat | None = None


class KeepThinking(Strict):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Strict):
    """Only the edit that removes nothing."""

    edits: Items[KeepThinking] | None = None


class CountBody(Strict):
    model: str | None = None
    messages: Annotated[Items[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Items[TextPart] | None = None
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Choosing | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # its earlier place
    # These change no result.
    cache_control: Json | None = None
    speed: str | None = None
    context_management: ContextManagement | None = None

    def call(self, **fields: Any) -> ChatCall:
        choice, output = self.tool_choice or Choosing(type="auto"), self.output_config or OutputConfig()
        if (choice.type == "tool") != (choice.name is not None):
            raise ApiError(
                400, 'tool_choice: The type "tool" needs a name, and no other has one.', param="tool_choice"
            )
        messages = self._messages()
        has_prefill = messages[-1]["role"] == "assistant"
        if has_prefill and "tool_calls" in messages[-1]:
            raise ApiError(400, "messages: The last tool_use has no tool_result.", param="messages")
        if has_prefill and not messages[-1]["content"]:
            messages, has_prefill = messages[:-1], False
        output_format = output.format or self.output_format
        return ChatCall(
            model=self.model,
            messages=template_messages(messages),
            has_prefill=has_prefill,
            tools=[] if choice.type == "none" else [tool.as_function() for tool in self.tools or ()],
            tool_choice=TOOL_CHOICES[choice.type],
            tool_name=choice.name,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            output_schema=output_format.schema_ if output_format else None,
            thinking={"enabled": True, "disabled": False}.get(self.thinking.type) if self.thinking else None,
            effort=output.effort,
            parameter_names=PARAMETER_NAMES,
            **fields,
        )

    def _messages(self) -> list[Json]:
        system = self.system
        if isinstance(system, list):
            system = [part for part in system if not part.text.startswith(BILLING_HEADER)]
        messages = [{"role": "system", "content": _joined(system, "system")}] if system else []
        for turn in self.messages:
            for message in turn.as_messages():
                add_message(messages, message)
        return messages


class MessagesBody(CountBody):
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: Items[str] | None = None
    stream: bool | None = None
    thread: Json | None = None
    # These change no result.
    metadata: Json | None = None
    service_tier: str | None = None
    inference_geo: str | None = None

    def call(self, **fields: Any) -> ChatCall:
        if self.thread is not None:  # at this code, Anthropic's tool runner goes on without one
            message = "thread: This server keeps no threads. Send the whole chat."
            raise ApiError(400, message, "thread_unsupported_request", "thread")
        sampling = self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"})
        sampling = given(sampling | {"n": 1, "stop": self.stop_sequences})
        return super().call(sampling=sampling, stops_at_context=True, stream=bool(self.stream), **fields)


class MessagesWriter(BlockWriter):
    def __init__(self, body: MessagesBody, request: GenerationRequest, model_name: str) -> None:
        super().__init__(request, model_name)
        # An agent that has not asked for thinking takes the first block for the text.
        self.shows_reasoning = bool(body.thinking and body.thinking.type != "disabled")
        self._omits_reasoning = bool(body.thinking and body.thinking.display == "omitted")
        self._fills_context = request.fills_context

    def started(self) -> Iterator[Json]:
        message = self._message([], 0) | {"stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": message}

    def block_started(self, block: Block) -> Iterator[Json]:
        empty: Json = {"input": {}} if block.call else {"signature": ""} if block.kind == "reasoning" else {}
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": self._content(block) | empty,
        }

    def block_grew(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind == "call":
            yield _delta(block, "input_json_delta", partial_json=text)
        elif block.kind == "text":
            yield _delta(block, "text_delta", text=text)
        elif not self._omits_reasoning:
            yield _delta(block, "thinking_delta", thinking=text)

    def block_ended(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", signature=self._content(block)["signature"])
        yield {"type": "content_block_stop", "index": block.index}

    def finished(self) -> Iterator[Json]:
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": len(self.choice.reply.token_ids)}
        yield {"type": "message_delta", "delta": self._stop(), "usage": usage}
        yield {"type": "message_stop"}

    def failed(self, error: ApiError) -> Json:
        return error.anthropic_body

    def answer(self, last_event: Json) -> Json:
        content = [*map(self._content, self.blocks)]
        return self._message(content, len(self.choice.reply.token_ids)) | self._stop()

    def _message(self, content: list[Json], output_tokens: int) -> Json:
        return {
            "id": f"msg_{self.name}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": content,
            "usage": {"input_tokens": self.prompt_tokens, "output_tokens": output_tokens},
        }

    def _content(self, block: Block) -> Json:
        if call := block.call:
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        shown, carried = ("", block.text) if self._omits_reasoning else (block.text, "")
        return {"type": "thinking", "thinking": shown, "signature": CARRIED + carried}

    def _stop(self) -> Json:
        finish_reason = self.choice.reply.finish_reason
        sequence = self.choice.stop_string() if finish_reason == "stop" else None
        reasons = {
            "stop": "stop_sequence" if sequence else "end_turn",
            "tool_calls": "tool_use",
            "length": "model_context_window_exceeded" if self._fills_context else "max_tokens",
        }
        return {"stop_reason": reasons[str(finish_reason)], "stop_sequence": sequence}


def _delta(block: Block, kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}
