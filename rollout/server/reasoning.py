"""Turns a call's wish to think, and how hard, into options of the chat template."""

from rollout.chat.harmony import Harmony
from rollout.chat.probes import QUESTION
from rollout.chat.templates import ChatFormat
from rollout.server.chat_calls import ChatCall, Json

SWITCHES = ("enable_thinking", "thinking")
HARMONY_EFFORTS = ("low", "medium", "high")


class Reasoning:
    def __init__(self, chat: ChatFormat) -> None:
        def prompt(**options: bool) -> str:
            return chat.codec.try_render([QUESTION], options)

        self._switches = [name for name in SWITCHES if prompt(**{name: True}) != prompt(**{name: False})]
        self._has_efforts = "reasoning_effort" in chat.codec.template_source
        self._is_harmony = isinstance(chat.reply_format, Harmony)
        self._prompt_opens_thought = bool(chat.opened_thought(chat.prompt_ids([QUESTION]).tolist()))

    def template_options(self, call: ChatCall) -> Json:
        effort = "none" if call.thinking is False else call.effort
        name = "effort" if effort == call.effort and effort is not None else "thinking"
        thinks = effort != "none"
        options: Json = dict.fromkeys(self._switches, thinks)
        if self._is_harmony and effort not in (None, *HARMONY_EFFORTS):
            raise call.refusal(name, "This model always thinks, at low, medium or high effort.")
        if self._has_efforts:
            return options | {"reasoning_effort": effort or ("medium" if self._is_harmony else "high")}
        if not options and thinks != self._prompt_opens_thought:
            raise call.refusal(
                name, f"This model's chat template cannot switch thinking {'on' if thinks else 'off'}."
            )
        return options
