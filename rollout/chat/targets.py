"""Finds what a model would have to generate in a chat, for supervised training.

A turn is what the template adds to the prompt of that turn, so templates need no {% generation %} marks.
Later turns are appended to it, as in an episode, even where the template would rewrite the earlier ones.
"""

import itertools
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rollout.chat import harmony, hermes, histories, probes
from rollout.chat.conversations import LOSS_KEYS, read_messages, read_tools
from rollout.chat.histories import Message, Messages
from rollout.chat.replies import END_THINK, THINK, Schemas
from rollout.chat.templates import ChatFormat
from rollout.engine.text import TextCodec
from rollout.errors import RolloutError, prefixed_errors

_ANCHOR = secrets.token_hex(16)
_LEAD_IN_CHARACTERS = 64  # enough for any mark that ends a prompt
_EMPTY_THOUGHT = re.compile(rf"\s*+(?:{THINK}\s*+)?{END_THINK}\s*+")
_SWITCH_THINKING_ON = "Switch thinking on in chat_template_options, or take it out of the reply."


class Span(NamedTuple):
    text: str
    is_target: bool = False


class Tokens(NamedTuple):
    token_ids: np.ndarray
    loss_mask: np.ndarray


def tokenize_messages(
    messages: Messages, tokenizer: Any, tools: Any, options: Mapping[str, Any], last_turn_only: bool
) -> Tokens:
    if not hasattr(tokenizer, "apply_chat_template"):
        raise RolloutError(f"Chat messages need a transformers tokenizer, not {type(tokenizer).__name__}.")
    if not isinstance(messages, list | tuple):
        raise RolloutError(f"A chat is a list of messages, not a {type(messages).__name__}.")
    with prefixed_errors("The chat "):
        messages, tools = read_messages(list(messages)), read_tools(tools)
    chat = _format_of(tokenizer, str(tokenizer.chat_template), tokenizer.eos_token)
    spans = chat_spans(chat.with_options(options) if options else chat, messages, tools, last_turn_only)
    return tokenize_spans(tokenizer, [require_unicode(spans)])[0]


@lru_cache(maxsize=4)
def _format_of(tokenizer: Any, template: str, eos: str | None) -> ChatFormat:
    """The template and the EOS are in the key, since users assign to them."""
    return ChatFormat(TextCodec.of_tokenizer(tokenizer))


def chat_spans(chat: ChatFormat, messages: Messages, tools: Schemas, last_turn_only: bool) -> list[Span]:
    """From the start of the chat to the end of its last target."""
    messages = [_without_end_mark(chat.codec, message) for message in histories.completed(messages)]
    messages, targets = _as_turns(chat, messages, _target_places(messages, last_turn_only))
    if not chat.codec.tokenizer.chat_template:
        return _spans_without_template(chat.codec, messages[: targets[-1] + 1], tools)
    if any("tool_calls" in messages[place] for place in targets):
        chat.require_readable_calls()
    if chat.traits.writes_reasoning:
        messages = [*messages[: targets[0]], *map(_with_reasoning_apart, messages[targets[0] :])]

    places = [place for place in range(targets[0], targets[-1] + 1) if messages[place]["role"] == "assistant"]
    spans: list[Span] = []
    so_far = ""
    for previous, place in itertools.pairwise([-1, *places]):
        prompt = chat.prompt_text(messages[:place], tools)
        if prompt.startswith(so_far):
            spans.append(Span(prompt.removeprefix(so_far)))
        else:
            is_first = all(message["role"] != "tool" for message in messages[:previous])
            spans.append(Span(_between_turns(chat, spans[-1].text, messages[previous + 1 : place], is_first)))
        reply = _reply(chat, messages[: place + 1], tools, prompt)
        spans.append(Span(reply, place in targets))
        so_far = prompt + reply
    return spans


def continuation_spans(chat: ChatFormat, prompt: str, reference: Messages) -> list[Span]:
    """For a prompt that is in the template already, and may have begun the reply."""
    _target_places([probes.QUESTION, *reference], last_turn_only=True)
    if len(reference) > 1 or not _is_plain(reference[0]):
        raise RolloutError("Only plain text can follow a prompt that is templated, or has begun the reply.")
    message = _without_end_mark(chat.codec, reference[0])
    _require_no_end_mark(chat.codec, message)
    probe = [probes.QUESTION, {"role": "assistant", "content": _ANCHOR}]
    ending = _reply(chat, probe, (), chat.prompt_text(probe[:1])).partition(_ANCHOR)[2]
    return [Span(prompt), Span(message["content"] + ending, True)]


def require_unicode(spans: list[Span]) -> list[Span]:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    try:
        "".join(span.text for span in spans).encode()
    except UnicodeEncodeError as error:
        raise RolloutError(f"The text is not valid Unicode: it has {error.object[error.start]!a}.") from None
    return spans


def tokenize_spans(tokenizer: Any, chats: Sequence[Sequence[Span]]) -> list[Tokens]:
    """No token straddles two spans, as none can straddle a prompt and its reply."""
    # Some tokenizers put a space before any text, so each span is tokenized after the end of the last.
    pairs = [
        (before.text[-_LEAD_IN_CHARACTERS:], span.text)
        for spans in chats
        for before, span in itertools.pairwise([Span(""), *spans])
    ]
    pieces = iter(_tokenize_after(tokenizer, pairs))
    tokenized = []
    for spans in chats:
        ids = [np.array(next(pieces), np.int32) for _ in spans]
        loss_mask = np.repeat([span.is_target for span in spans], [len(each) for each in ids])
        tokenized.append(Tokens(np.concatenate(ids), loss_mask))
    return tokenized


def _tokenize_after(tokenizer: Any, pairs: list[tuple[str, str]]) -> list[list[int]]:
    """The tokens of each pair's second text. One call takes them all, and spreads them over the cores."""
    texts = [text for lead_in, span in pairs for text in (lead_in, lead_in + span)]
    ids = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
    pieces = []
    for (lead_in, span), head, whole in zip(pairs, ids[::2], ids[1::2], strict=True):
        if whole[: len(head)] == head:
            pieces.append(whole[len(head) :])
        else:  # a token took in both sides, which few do after a digit
            pieces += _tokenize_after(tokenizer, [("" if lead_in == "0" else "0", span)])
    return pieces


def _target_places(messages: Messages, last_turn_only: bool) -> list[int]:
    roles = [message["role"] for message in messages]
    # A greeting before the user's first message answers nothing.
    first = roles.index("user") + 1 if "user" in roles else 1
    places = [place for place in range(first, len(roles)) if roles[place] == "assistant"]
    targets = [place for place in (places[-1:] if last_turn_only else places) if _is_target(messages[place])]
    if not targets:
        cause = "is empty or has a weight of 0" if places else "is missing"
        raise RolloutError(f"There is nothing to learn from: the assistant's reply {cause}.")
    return targets


def _is_target(message: Message) -> bool:
    for key in LOSS_KEYS:
        if message.get(key, 1) not in (0, 1):
            raise RolloutError(f"A message's {key} must be 0 or 1, not {message[key]!r}.")
    says_something = message["content"].strip() or not _is_plain(message)
    return bool(says_something) and all(message.get(key, 1) for key in LOSS_KEYS)


def _is_plain(message: Message) -> bool:
    return not any(message.get(key) for key in ("tool_calls", *histories.REASONING_KEYS))


def _as_turns(chat: ChatFormat, messages: Messages, targets: list[int]) -> tuple[Messages, list[int]]:
    """Where a template takes one call a message, each call is a turn."""
    if not chat.traits.has_one_call_per_message:
        return messages, targets
    turns: list[Message] = []
    target_turns, place = [], 0
    for message, results in histories.with_results(messages):
        for turn in histories.one_call_each([message, *results]):
            if place in targets and turn["role"] == "assistant":
                target_turns.append(len(turns))
            turns.append(turn)
        place += 1 + len(results)
    return turns, target_turns


def _without_end_mark(codec: TextCodec, message: Message) -> Message:
    """Some datasets end each reply with the EOS, which must not be written twice."""
    end = message["role"] == "assistant" and codec.turn_end_pattern.search(message["content"])
    if end and not message["content"][end.end() :].strip():
        return {**message, "content": message["content"][: end.start()]}
    return message


def _with_reasoning_apart(message: Message) -> Message:
    """So that the template writes a <think> block in its own form, and puts no empty one before it."""
    thought, end, answer = message["content"].lstrip().partition(END_THINK)
    if (
        message["role"] != "assistant"
        or message.get("reasoning_content")
        or not (end and thought.startswith(THINK))
    ):
        return message
    reasoning = dict.fromkeys(histories.REASONING_KEYS, thought.removeprefix(THINK).strip())
    return {**message, "content": answer.lstrip(), **reasoning}


def _spans_without_template(codec: TextCodec, messages: Messages, tools: Schemas) -> list[Span]:
    *system, question, reply = messages
    roles = [message["role"] for message in messages[:-1]]
    if roles not in (["user"], ["system", "user"]) or not _is_plain(reply):
        raise RolloutError(
            "The model has no chat template, so it can learn only one plain reply to one prompt. "
            "Give its tokenizer a template, or use a chat model."
        )
    _require_no_end_mark(codec, reply)
    parts = [*(each["content"] for each in system), hermes.offer(tools) if tools else "", question["content"]]
    prompt, tokenizer = "\n\n".join(filter(None, parts)), codec.tokenizer
    if tokenizer.encode("")[:1] == [tokenizer.bos_token_id] and not prompt.startswith(tokenizer.bos_token):
        prompt = tokenizer.bos_token + prompt
    return [Span(prompt), Span(reply["content"] + _eos(codec), True)]


def _reply(chat: ChatFormat, messages: Messages, tools: Schemas, prompt: str) -> str:
    """The last message as the model would write it after `prompt`, with the mark at which it stops."""
    message = messages[-1]
    _require_no_end_mark(chat.codec, message)
    whole = chat.render(messages, tools, starts_reply=False)
    written = whole.removeprefix(prompt) if whole.startswith(prompt) else _after_header(chat, messages, tools)
    reply = _with_thought(chat, prompt, _through_end_mark(chat, written, message), message)

    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    for text in [message["content"].rpartition(END_THINK)[2], *names]:
        if not _holds(reply, text):
            raise RolloutError(
                f"The model's chat template leaves {text.strip()[:40]!r} out of an assistant's turn"
                f"{' with tool calls' if names else ''}, so that cannot be learned."
            )
    return reply


def _after_header(chat: ChatFormat, messages: Messages, tools: Schemas) -> str:
    """For templates that move the system text, or open a thought only in a prompt."""
    *earlier, before, message = messages
    anchored = [*earlier, {**before, "content": before["content"] + _ANCHOR}]
    header = chat.render(anchored, tools, starts_reply=True).rpartition(_ANCHOR)[2]
    written = chat.render([*anchored, message], tools, starts_reply=False).rpartition(_ANCHOR)[2]
    shared = probes.shared_start(header, written)
    unmatched = header.removeprefix(shared)
    for tag in itertools.chain(*chat.reply_format.thought_tags):
        unmatched = unmatched.replace(tag.strip(), "")
    if unmatched.strip():
        raise RolloutError(
            f"The model's chat template ends a prompt with {header[-80:]!r}, but writes "
            f"{written[: len(header) + 20][-100:]!r} in a whole chat, so the start of the reply is not known."
        )
    return written.removeprefix(shared)


def _through_end_mark(chat: ChatFormat, written: str, message: Message) -> str:
    ends = chat.codec.turn_end_pattern
    if end := ends.search(written):
        return written[: end.end()]
    if isinstance(chat.reply_format, harmony.Harmony):  # some of its templates close every message alike
        return written.removesuffix(harmony.END) + harmony.RETURN
    # GLM has no end of its own, and stops at the next turn's opening.
    results = [{"role": "tool", "content": "?"}] if "tool_calls" in message else []
    if chat.codec.turn_ends and (end := ends.search(chat.after_reply(results or [probes.QUESTION], True))):
        return written + end[0]
    return written.rstrip() + _eos(chat.codec)


def _with_thought(chat: ChatFormat, prompt: str, reply: str, message: Message) -> str:
    """Some templates drop even the last turn's thinking, or leave open the thought that the prompt began."""
    in_text = message["content"].rpartition(END_THINK)[0].strip().removeprefix(THINK)
    thought = (message.get("reasoning_content") or in_text).strip()
    start, end = (tag.strip() for tag in chat.reply_format.thought_tags[0])
    if thought and prompt.rstrip().endswith(end):
        raise RolloutError(
            "A reply has thinking, but the chat template closes the thought in the prompt. "
            f"{_SWITCH_THINKING_ON}"
        )
    is_open = prompt.rstrip().endswith(start)
    if _holds(reply, thought) and (end in reply or not is_open):
        return reply
    if not thought:
        return end + reply
    if start != THINK:
        raise RolloutError(
            "The model's chat template leaves out a reply's thinking, so that cannot be learned. "
            f"{_SWITCH_THINKING_ON}"
        )
    answer = reply[empty.end() :] if (empty := _EMPTY_THOUGHT.match(reply)) else reply
    opening = "" if is_open else f"{THINK}\n"
    return f"{opening}{thought}\n{END_THINK}\n\n{answer.lstrip()}"


def _between_turns(chat: ChatFormat, reply: str, observations: Messages, is_first: bool) -> str:
    """From the mark that ended `reply` to the start of the next one."""
    text, ends = chat.after_reply(observations, is_first), chat.reply_format.TURN_ENDS
    if reply.endswith(ends) and (own := next(filter(text.startswith, ends), "")):
        return text.removeprefix(own)
    end = chat.codec.turn_end_pattern.search(text) if chat.codec.turn_ends else None
    return text[end.end() :] if end else text


def _require_no_end_mark(codec: TextCodec, message: Message) -> None:
    texts = [message["content"], message.get("reasoning_content"), message.get("tool_calls")]
    if end := codec.turn_end_pattern.search(" ".join(str(text) for text in texts if text)):
        raise RolloutError(f"An assistant's message has {end[0]!r} within it, where the model would stop.")


def _holds(reply: str, text: str) -> bool:
    """Spacing does not count, since templates trim it."""
    return text.strip() in reply or "".join(text.split()) in "".join(reply.split())


def _eos(codec: TextCodec) -> str:
    if not codec.tokenizer.eos_token:
        raise RolloutError(
            "Nothing can end a reply: the tokenizer has no EOS, and no template with an end mark."
        )
    return codec.tokenizer.eos_token
