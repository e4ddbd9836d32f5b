"""Learns from a chat template which marks a model thinks between."""

import re
from dataclasses import replace

from rollout.chat.histories import REASONING_KEYS
from rollout.chat.probes import QUESTION, TOOLS, Prober, calls_with
from rollout.chat.replies import ReplyFormat
from rollout.engine.turn_ends import TAG

_THOUGHT, _ANSWER = "probe-thought", "probe-answer"
_SWITCHED_ON = {"enable_thinking": True, "thinking": True}
_THINKING = dict.fromkeys(REASONING_KEYS, _THOUGHT)
_TAG_IN_SOURCE = re.compile(r"[<\[\u25c1][\w|:\uff5c\u2581-]{2,40}[>\]\u25b7]")
_NAMES_THINKING = re.compile("think|thought|reason|scratchpad|monologue", re.IGNORECASE)


def with_thinking(reply_format: ReplyFormat, prober: Prober) -> ReplyFormat:
    """Unchanged if the template has no other marks than the format knows."""
    start, end = _written_around_reasoning(prober)
    if not (start and end):
        start, end = _named_in_source(prober, reply_format)
    if not start or any(known in start or closer in end for known, closer in reply_format.thought_tags):
        return reply_format
    # Cohere's and others' templates also put the answer between marks.
    plain = prober.reply([{"role": "assistant", "content": _ANSWER}], **_SWITCHED_ON)
    before, _, after = plain.partition(_ANSWER)
    opener = before.rpartition(end)[2].strip()
    closer = prober.codec.turn_end_pattern.split(after)[0].strip()
    end = end.removesuffix(opener).strip() or end
    tags = ((start, end), *reply_format.thought_tags)
    return replace(reply_format, thought_tags=tags, answer_tags=(opener, closer))


def writes_reasoning(prober: Prober) -> bool:
    """Whether the template has a place for a message's reasoning, apart from its content."""
    return _THOUGHT in prober.reply([{"role": "assistant", "content": _ANSWER, **_THINKING}], **_SWITCHED_ON)


def _written_around_reasoning(prober: Prober) -> tuple[str, str]:
    reply = prober.reply([{"role": "assistant", "content": _ANSWER, **_THINKING}], **_SWITCHED_ON)
    if found := re.search(f"(.*){_THOUGHT}(.*){_ANSWER}", reply, re.DOTALL):
        if found[1].strip():
            return found[1].strip(), found[2].strip()
        prompt = prober.render([QUESTION], **_SWITCHED_ON)  # it has opened the thought
        return "".join(re.findall(rf"({TAG})\s*\Z", prompt)), found[2].strip()
    # Gemma 4's earlier templates keep only the thinking that led to a call.
    calling, result = calls_with([{"role": "tool", "content": "?"}], [{"text": "?"}])
    reply = prober.reply([{**calling, **_THINKING}, result], tools=TOOLS, **_SWITCHED_ON)
    found = re.search(rf"(.*){_THOUGHT}\s*({TAG})", reply, re.DOTALL)
    return (found[1].strip(), found[2]) if found else ("", "")


def _named_in_source(prober: Prober, reply_format: ReplyFormat) -> tuple[str, str]:
    """A pair of tags that is called thinking, or whose text the template takes out of earlier replies."""
    source, prompt = prober.codec.template_source, prober.render([QUESTION], **_SWITCHED_ON).rstrip()
    for start in dict.fromkeys(_TAG_IN_SOURCE.findall(source.replace("</", "<").replace("[/", "["))):
        if start in dict(reply_format.thought_tags):
            continue
        closers = _closers(start)
        end = next((end for end in closers if end in source), closers[0] if prompt.endswith(start) else "")
        if not end:
            continue
        earlier = {"role": "assistant", "content": f"{start}{_THOUGHT}{end}{_ANSWER}"}
        shown = prober.render([QUESTION, earlier, QUESTION])
        if _NAMES_THINKING.search(start) or (_ANSWER in shown and _THOUGHT not in shown):
            return start, end
    return "", ""


def _closers(start: str) -> list[str]:
    spellings = [
        re.sub("START|BEGIN", "END", re.sub("start|begin", "end", start)),
        re.sub(r"^\W+", r"\g<0>/", start),
        re.sub(r"^<\|(\w+)>$", r"<\1|>", start),
    ]
    return [end for end in spellings if end != start]
