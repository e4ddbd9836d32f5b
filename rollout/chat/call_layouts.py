"""Cuts the probes' calls, as a template writes them, into the fixed text around names and arguments."""

import re
from dataclasses import dataclass

from rollout.chat.formats import PROBE_CALLS, TemplateTraits
from rollout.chat.probes import calls_with
from rollout.errors import RolloutError

_GAP = "(.*?)"
_JSON_CALLS = [
    rf'probe_first{_GAP}\{{\s*"count".*?"first value"\s*\}}{_GAP}',
    rf'probe_second.*?\{{\s*"text":\s*"second value"\s*\}}{_GAP}',
]
_TAGGED_CALLS = [
    rf"probe_first{_GAP}(?P<key>\s*<[^<]*?)count(?P<json>.*?)7(?P<end>.*?)(?P=key)flags.*?"
    rf"(?P=key)text(?P<text>.*?)first value(?P=end){_GAP}",
    rf"probe_second.*?second value(?P=end){_GAP}",
]


@dataclass(frozen=True)
class ArgumentTags:
    before_key: str
    before_text: str
    before_json: str
    after_value: str


@dataclass(frozen=True)
class CallLayout:
    before: str
    """The first name."""
    after_name: str
    between: str | None
    """One call's arguments and the next one's name. None if there is only one call."""
    after: str
    tags: ArgumentTags | None
    """None where the arguments are a JSON object."""

    @property
    def is_bare(self) -> bool:
        """Whether it is JSON with no mark before it."""
        return self.before.lstrip("[ ").startswith("{")


def call_layouts(traits: TemplateTraits) -> list[CallLayout]:
    """That of one call comes first. Where several calls are only more of the same, theirs is the only one."""
    layouts = [_layout(text, traits) for text in traits.written_calls or _written_as_text(traits)]
    return layouts[-1:] if layouts[0].before == layouts[-1].before else layouts


def _written_as_text(traits: TemplateTraits) -> list[str]:
    """For a template that has no place for calls."""
    results = [{"role": "tool", "name": call.name} for call in PROBE_CALLS]
    arguments = [call.arguments for call in PROBE_CALLS]
    messages = [calls_with(results[:count], arguments[:count])[0] for count in (1, 2)]
    return [traits.reply_format.as_plain_messages([each], ())[0]["content"] for each in messages]


def _layout(written: str, traits: TemplateTraits) -> CallLayout:
    starts = [start for start in map(written.find, traits.reply_format.call_openers) if start >= 0]
    written = written[min(starts, default=0) :].lstrip()  # without an empty thought
    count = sum(call.name in written for call in PROBE_CALLS)
    if found := re.fullmatch(_GAP + "".join(_JSON_CALLS[:count]), written, re.DOTALL):
        tags = None
    elif found := re.fullmatch(_GAP + "".join(_TAGGED_CALLS[:count]), written, re.DOTALL):
        tags = ArgumentTags(*found.group("key", "text", "json", "end"))
    if found:
        gaps = found.groups()
        layout = CallLayout(gaps[0], gaps[1], gaps[-2] if count > 1 else None, gaps[-1], tags)
        if (starts or layout.is_bare) and (tags is None or "<" in tags.after_value):
            return layout
    form = traits.reply_format.call_form
    raise RolloutError(
        f"This model's form of tool calls cannot be constrained: {form.example if form else written!r}."
    )
