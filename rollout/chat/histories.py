"""Arranges a chat's earlier messages for templates that are strict about their order."""

import itertools
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollout.errors import RolloutError

Message = Mapping[str, Any]
Messages = Sequence[Message]
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def completed(messages: Messages) -> Messages:
    """With each fact wherever a template may look: reasoning under all its keys, and calls' ids and names."""
    shown = [dict(message) for message in messages]
    for place, message in enumerate(shown):
        texts = [text for key in REASONING_KEYS if isinstance(text := message.get(key), str) and text]
        if texts and message.get("role") == "assistant":
            message |= dict.fromkeys(REASONING_KEYS, texts[0])
        if calls := message.pop("tool_calls", None):  # templates take even an empty list for a call
            following = shown[place + 1 : place + 1 + len(calls)]
            results = list(itertools.takewhile(lambda each: each.get("role") == "tool", following))
            message["tool_calls"] = _linked(calls, results, place)
    return shown


def _linked(calls: Messages, results: list[dict[str, Any]], place: int) -> Messages:
    """The calls, each with an id. Each result is given the id and the name of its call, if it lacks them."""
    ids = dict(enumerate(result.get("tool_call_id") for result in results))
    linked = [
        {**call, "id": call.get("id") or ids.get(index) or f"{place}.{index}"}
        for index, call in enumerate(calls)
    ]
    by_id = {str(call["id"]): call for call in linked}
    for call, result in zip(linked, results, strict=False):
        call_id = str(result.setdefault("tool_call_id", call["id"]))
        answered = call if call_id == str(call["id"]) else by_id.get(call_id, call)
        result.setdefault("name", answered["function"]["name"])
    return linked


def one_call_each(messages: Messages) -> Messages:
    """A message with several calls becomes one for each, followed by its result."""
    shown: list[Message] = []
    for message, results in with_results(messages):
        if "tool_calls" not in message:
            shown.append(message)
        for index, call in enumerate(message.get("tool_calls", ())):
            text = message if index == 0 else {"role": "assistant", "content": ""}
            shown += [{**text, "tool_calls": [call]}, *results[index : index + 1]]
    return shown


def with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def with_results(messages: Messages) -> Iterator[tuple[dict[str, Any], list[Message]]]:
    """Each message, with the results of its calls in the calls' order: templates tell them apart by that."""
    groups: list[tuple[dict[str, Any], list[Message]]] = []
    for message in messages:
        if message.get("role") == "tool" and groups and "tool_calls" in groups[-1][0]:
            groups[-1][1].append(message)
            continue
        groups.append((dict(message), []))
    for message, results in groups:
        yield message, _in_order(results, message["tool_calls"]) if results else []


def alternating(messages: Messages) -> Messages:
    """Neighbouring texts of the same role become one message, with a blank line between them."""

    def role_if_text(message: Message) -> str | None:
        is_text = isinstance(message.get("content"), str) and not message.get("tool_calls")
        return message.get("role") if is_text else None

    merged: list[Message] = []
    for role, group in itertools.groupby(messages, role_if_text):
        run = list(group)
        if role in ("system", "user", "assistant"):
            merged.append({**run[0], "content": "\n\n".join(message["content"] for message in run)})
        else:
            merged += run
    return merged


def _in_order(results: Messages, calls: Messages) -> list[Message]:
    if len(results) != len(calls):
        raise RolloutError(
            f"An assistant message has {len(calls)} tool calls, and {len(results)} results follow it. "
            "This model needs one tool message for each call."
        )
    by_id: defaultdict[str, deque[Message]] = defaultdict(deque)
    for result in results:
        by_id[str(result.get("tool_call_id"))].append(result)
    ordered = []
    for call_id in (str(call["id"]) for call in calls):
        if not by_id[call_id]:
            raise RolloutError(
                f"No tool message has the tool_call_id {call_id[:100]!r} of the call before it."
            )
        ordered.append(by_id[call_id].popleft())
    return ordered
