"""The request bodies. A parameter that would change the result and that we cannot honour is refused."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rollout.chat.conversations import read_tools
from rollout.server.chat_calls import ChatCall, Json, ToolChoice, template_messages
from rollout.server.errors import ApiError
from rollout.server.images import content_of
from rollout.server.limits import MAX_MESSAGES, MAX_TOOLS, require_few_entries
from rollout.types import MAX_STOPS, MAX_TOP_LOGPROBS

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
"""An error for each wrong item of a long list would take gigabytes."""
Entries = Annotated[dict[str, Item], BeforeValidator(require_few_entries)]
Zero = Annotated[float, Field(ge=0, le=0)]
One = Annotated[float, Field(ge=1, le=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


def given(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}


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


class ImageUrl(Lenient):
    url: str


class ImagePart(Lenient):
    type: Literal["image_url"]
    image_url: ImageUrl

    @property
    def url(self) -> str:
        return self.image_url.url


class CalledFunction(Lenient):
    name: str
    arguments: str


class PastCall(Lenient):
    id: str | None = None
    type: str | None = "function"
    function: CalledFunction


class Message(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Items[PastCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def as_stored(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        if isinstance(self.content, list):
            message["content"] = content_of(self.content, self.role)
        if self.role == "assistant":
            message.setdefault("content", "")
        return message


class Function(Lenient):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """It stays as it was sent, since templates print all its keys, in their order."""
    Tool.model_validate(tool)
    return given(tool)


class NamedFunction(Strict):
    name: str


class NamedTool(Strict):
    type: Literal["function"]
    function: NamedFunction


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None

    def described(self) -> Json:
        return ({"description": self.description} if self.description else {}) | (self.schema_ or {})


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def output_schema(self) -> Json | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise ApiError(400, "response_format: It lacks its json_schema.", param="response_format")
        return self.json_schema.described()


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
    tool_choice: ToolChoice | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Entries[bool | int | str | None] | None = None
    # Refused later unless they do nothing, since a training run replaces them.
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    verbosity: Verbosity | None = None
    # As in OnlyDefaults.
    modalities: Items[Literal["text"]] | None = None
    functions: Annotated[list[Any], Field(max_length=0)] | None = None
    function_call: Literal["auto", "none"] | None = None
    echo: Literal[False] | None = None
    add_generation_prompt: Literal[True] | None = None
    continue_final_message: Literal[False] | None = None

    def call(self) -> ChatCall:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        choice = self.tool_choice or "auto"
        sampling = {"max_tokens": self.max_completion_tokens, "top_logprobs": self.top_logprobs}
        unsupported = {
            "presence_penalty": self.presence_penalty or None,
            "frequency_penalty": self.frequency_penalty or None,
            "verbosity": None if self.verbosity == "medium" else self.verbosity,
        }
        return ChatCall(
            model=self.model,
            messages=template_messages([message.as_stored() for message in self.messages]),
            tools=[] if choice == "none" else read_tools(self.tools),
            tool_choice="required" if isinstance(choice, NamedTool) else choice,
            tool_name=choice.function.name if isinstance(choice, NamedTool) else None,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            output_schema=self.response_format.output_schema() if self.response_format else None,
            sampling=self.sampling() | given(sampling),
            effort=self.reasoning_effort,
            unsupported=given(unsupported),
            template_options=given(self.chat_template_kwargs or {}),
            stream=bool(self.stream),
            with_logprobs=bool(self.logprobs),
            with_ids=bool(self.return_token_ids),
            parameter_names={"output_schema": "response_format", "effort": "reasoning_effort"},
        )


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
