"""The request bodies. A parameter that would change the result and that we cannot honour is refused."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rollout.chat.conversations import read_messages, read_tools
from rollout.errors import RolloutError, prefixed_errors
from rollout.server.errors import ApiError
from rollout.server.limits import MAX_MESSAGES, MAX_TOOLS, require_few_entries, require_few_values
from rollout.types import MAX_STOPS, MAX_TOP_LOGPROBS

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
"""An error for each wrong item of a long list would take gigabytes."""
Entries = Annotated[dict[str, Item], BeforeValidator(require_few_entries)]
Zero = Annotated[float, Field(ge=0, le=0)]
One = Annotated[float, Field(ge=1, le=1)]


class Strict(BaseModel):
    """An unknown parameter is refused unless it is null, which asks for nothing."""

    model_config = ConfigDict(extra="allow", strict=True)

    @model_validator(mode="after")
    def _refuse_unknown(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None:
                raise ApiError(400, f"{name[:200]}: This server has no such parameter.", param=name[:200])
        return self


class Lenient(BaseModel):
    """For objects that clients send back with all the fields that some server gave them."""

    model_config = ConfigDict(extra="ignore", strict=True)


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: Literal[False] | None = None


class Sampling(Strict):
    """Named as in SamplingParams."""

    n: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_STOPS)] | None = None
    ignore_eos: bool | None = None
    seed: int | None = None

    def sampling(self) -> dict[str, Any]:
        return self.model_dump(include=set(Sampling.model_fields), exclude_none=True)


class Bookkeeping(Strict):
    """They steer a provider's records, billing or speed, and change no result."""

    user: str | None = None
    safety_identifier: str | None = None
    request_id: str | None = None
    store: bool | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    prediction: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None


class OnlyDefaults(Strict):
    """OpenAI's and vLLM's parameters that we lack, at the values where they do nothing."""

    presence_penalty: Zero | None = None
    frequency_penalty: Zero | None = None
    repetition_penalty: One | None = None
    length_penalty: One | None = None
    logit_bias: Entries[Zero] | None = None
    min_tokens: Literal[0] | None = None
    use_beam_search: Literal[False] | None = None


class GenerationBody(Strict):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None

    def sampling(self) -> dict[str, Any]:
        raise NotImplementedError


class TextBody(Sampling, Bookkeeping, OnlyDefaults, GenerationBody):
    best_of: int | None = None
    skip_special_tokens: Literal[True] | None = None
    include_stop_str_in_output: Literal[False] | None = None

    @model_validator(mode="after")
    def _refuse_selection(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ApiError(400, "best_of must equal n, as this server returns every sample.", param="best_of")
        return self


class CompletionBody(TextBody):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0)] | None = None
    suffix: Literal[""] | None = None

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class TextPart(Lenient):
    type: Literal["text"]
    text: str


class CalledFunction(Lenient):
    name: str
    arguments: str


class PastCall(Lenient):
    id: str | None = None
    type: str | None = "function"
    function: CalledFunction


class Message(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Items[PastCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def as_stored(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        if self.role == "assistant":
            message.setdefault("content", "")
        for call in message.get("tool_calls", ()):
            try:
                call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
            except (ValueError, RecursionError):
                raise RolloutError("The arguments of an earlier tool call are not valid JSON.") from None
        return message


class Function(Lenient):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """It stays as it was sent, since templates print all its keys, in their order."""
    Tool.model_validate(tool)
    return {name: value for name, value in tool.items() if value is not None}


class TextFormat(Strict):
    type: Literal["text"]


class ChatBody(TextBody):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: (
        Annotated[
            Items[Annotated[dict[str, Any], AfterValidator(_checked_tool)]], Field(max_length=MAX_TOOLS)
        ]
        | None
    ) = None
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: bool | None = None
    response_format: TextFormat | None = None
    chat_template_kwargs: Entries[bool | int | str | None] | None = None
    # As in OnlyDefaults.
    modalities: Items[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    functions: Annotated[list[Any], Field(max_length=0)] | None = None
    function_call: Literal["auto", "none"] | None = None
    echo: Literal[False] | None = None
    add_generation_prompt: Literal[True] | None = None
    continue_final_message: Literal[False] | None = None

    @model_validator(mode="after")
    def _refuse_single_call(self) -> Self:
        if self.parallel_tool_calls is False and self.tools and self.tool_choice != "none":
            raise ApiError(
                400,
                "parallel_tool_calls cannot be false, as this server does not constrain the model.",
                param="parallel_tool_calls",
            )
        return self

    def template_messages(self) -> list[dict[str, Any]]:
        calls = [call for message in self.messages for call in message.tool_calls or ()]
        require_few_values(call.function.arguments.encode() for call in calls)  # JSON within the JSON
        stored = [message.as_stored() for message in self.messages]
        with prefixed_errors("The request "):
            return read_messages(stored)

    def template_options(self) -> dict[str, Any]:
        return {name: value for name, value in (self.chat_template_kwargs or {}).items() if value is not None}

    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else read_tools(self.tools)


class TokenSampling(Sampling, OnlyDefaults):
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    # These shape text and expert choices, and the answer has neither.
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    routed_experts_prompt_start: int | None = None


class TokensBody(GenerationBody):
    """vLLM's token-in, token-out request."""

    token_ids: Annotated[Items[int], Field(min_length=1)]
    sampling_params: TokenSampling
    request_id: Annotated[str, Field(max_length=256)] | None = None  # each event of a stream repeats it
    priority: Literal[0] | None = None
    cache_salt: str | None = None
    """Trainers change it to keep older weights' KV out, which an update does here by itself."""

    def sampling(self) -> dict[str, Any]:
        return self.sampling_params.sampling()


class WeightsBody(Strict):
    path: Annotated[str, Field(min_length=1, max_length=4096)]
