"""Learns a model's format from its template, never from a reply, which may only quote one."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rollout.chat import harmony, mistral
from rollout.chat.call_forms import SYNTAXES, CallForm
from rollout.chat.calls import CALL, END_CALL, ToolCall
from rollout.chat.gemma import Gemma
from rollout.chat.probes import QUESTION, TOOLS, Prober, calls_with
from rollout.chat.replies import DEFAULT_FORMAT, ReplyFormat
from rollout.chat.thinking import with_thinking, writes_reasoning
from rollout.engine.text import TextCodec
from rollout.engine.turn_ends import TAG

PROBE_CALLS = [
    ToolCall("probe_first", {"count": 7, "flags": [True, False], "text": "first value"}),
    ToolCall("probe_second", {"text": "second value"}),
]
_EXAMPLE = ToolCall("NAME", {"text": "VALUE"})
_RESULT = "probe-result"


@dataclass(frozen=True)
class TemplateTraits:
    """What a template does with a chat. We write as text whatever it has no place for."""

    reply_format: ReplyFormat
    takes_system: bool
    roles_alternate: bool
    lists_tools: bool
    writes_reasoning: bool
    writes_calls: bool = False
    has_one_call_per_message: bool = False
    takes_arguments_as_text: bool = False
    written_calls: tuple[str, ...] = ()
    """The first of `PROBE_CALLS` as the template writes it, and both if a message can have two."""
    tool_problem: str = ""
    """Why the model's calls cannot be read, if so."""


def learn_traits(codec: TextCodec, options: Mapping[str, Any]) -> TemplateTraits:
    prober = Prober(codec, options)
    offer = prober.render([QUESTION], tools=TOOLS)
    traits = TemplateTraits(
        with_thinking(_family(codec), prober),
        takes_system="probe-system"
        in prober.render([{"role": "system", "content": "probe-system"}, QUESTION]),
        roles_alternate=not prober.render([QUESTION, QUESTION]),
        lists_tools=PROBE_CALLS[0].name in offer,
        writes_reasoning=writes_reasoning(prober),
    )
    native = _with_own_calls(traits, prober)
    if native and (traits.lists_tools or not native.tool_problem):
        return native
    if traits.lists_tools and not _asks_for_hermes(offer):
        return replace(traits, tool_problem="lists tools, but does not show how a call is written")
    return traits


def _family(codec: TextCodec) -> ReplyFormat:
    """These three have rules that no rendering shows."""
    # The template comes first, since a fine-tune may keep a family's tokens and speak ChatML.
    template = codec.template_source

    def has(mark: str) -> bool:
        return mark in template or codec.token_id(mark) is not None

    if harmony.MESSAGE in template and has(harmony.CHANNEL):
        return harmony.Harmony()
    if "[INST]" in template and (has(mistral.TOOL_CALLS) or has(mistral.THINK)):
        return mistral.Mistral(
            template_has_thinking=mistral.THINK in template,
            template_has_system_turn="[SYSTEM_PROMPT]" in template,
        )
    if "<start_of_turn>" in template:
        return Gemma()
    return DEFAULT_FORMAT


def _with_own_calls(traits: TemplateTraits, prober: Prober) -> TemplateTraits | None:
    """None if the template writes no calls."""
    for as_text in (False, True):
        for calls in (PROBE_CALLS, PROBE_CALLS[:1]):
            if not (written := _written(calls, as_text, prober)):
                continue
            traits = replace(
                traits,
                writes_calls=True,
                has_one_call_per_message=len(calls) == 1,
                takes_arguments_as_text=as_text,
                written_calls=(_written(calls[:1], as_text, prober), written)[: len(calls)],
            )
            example = _written([_EXAMPLE], as_text, prober)
            for reply_format in [traits.reply_format, *_candidates(traits.reply_format, written, example)]:
                if reply_format.split(written, TOOLS).calls == calls:
                    return replace(traits, reply_format=reply_format)
            return replace(
                traits, tool_problem=f"writes tool calls in a form that cannot be read: {example!r}"
            )
    return None


def _written(calls: list[ToolCall], as_text: bool, prober: Prober) -> str:
    """The turn in which the model would make these calls, without its end. Empty if one is left out."""
    results = [{"role": "tool", "name": call.name, "content": _RESULT} for call in calls]
    arguments = [json.dumps(call.arguments) if as_text else call.arguments for call in calls]
    reply = prober.reply(calls_with(results, arguments), tools=TOOLS)
    before, value, after = reply.partition(calls[-1].arguments["text"])
    return before + value + prober.codec.turn_end_pattern.split(after)[0].rstrip() if value else ""


def _candidates(reply_format: ReplyFormat, written: str, example: str) -> list[ReplyFormat]:
    """Any tag before the first name may open the calls, and the last tag closes them."""
    openers = re.findall(TAG, written.partition(PROBE_CALLS[0].name)[0])
    closer = "".join(re.findall(rf"({TAG})\Z", written))
    return [
        replace(reply_format, call_form=CallForm(opener, closer, syntax, example[example.find(opener) :]))
        for opener in openers
        if not any(opener in tags for tags in reply_format.thought_tags)
        for syntax in SYNTAXES
    ]


def _asks_for_hermes(offer: str) -> bool:
    """SmolLM3's template explains the form, and leaves it to the content of a message to hold the calls."""
    examples = re.findall(f"{CALL}(.*?){END_CALL}", offer, re.DOTALL)
    return any('"name"' in example for example in examples) if any(examples) else CALL in offer
