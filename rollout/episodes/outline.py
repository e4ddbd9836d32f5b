"""What a user's environment, tools or agent offer, as far as that shows without running them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rollout.errors import RolloutError
from rollout.user_code import UserCode, place_of

Loaded = dict[str, Callable[..., Any]]


@dataclass(frozen=True)
class Outline:
    tools: dict[str, str] = field(default_factory=dict)
    """The file and line of each, be it a function or a method."""
    class_name: str | None = None
    """Of the environment, or of the class among the tools. Each episode has an instance of it."""
    is_environment: bool = False
    hooks: dict[str, str] = field(default_factory=dict)
    """The file and line of `__init__`, and of its `reset`, `step`, `get_reward` and `close`, if any."""
    methods: list[str] = field(default_factory=list)
    """Those that are tools."""
    agent: str | None = None
    """Its name, file and line."""

    @property
    def gives_reward(self) -> bool:
        return self.is_environment or "get_reward" in self.hooks

    def label(self, hook: str) -> str:
        """For messages. Of a function that returns the environment, only its own place is known."""
        return f"{self.class_name}.{hook} ({self.hooks.get(hook, self.hooks['__init__'])})"


def load_agent(code: UserCode, options: dict[str, Any]) -> tuple[Loaded, Outline]:
    """It then takes only a row. A class is built once, with the options."""
    agent = code.load()
    label = f"{code.name} ({place_of(agent)})"
    if inspect.isclass(agent):
        agent, options = code.load(build_classes=True, keywords=options), {}
    try:
        inspect.signature(agent).bind({}, **options)
    except TypeError as error:
        raise RolloutError(f"{label} cannot be called with (row, **episodes.options): {error}.") from None
    return {code.name: partial(agent, **options)}, Outline(agent=label)


def outline_of(loaded: Loaded, is_environment: bool) -> Outline:
    names = [name for name, code in loaded.items() if is_environment or inspect.isclass(code)]
    tools = {name: place_of(code) for name, code in loaded.items() if name not in names}
    if not names:
        return Outline(tools)
    if len(names) > 1:
        raise RolloutError(f"episodes.tools may have one class, not {' and '.join(names)}. Merge them.")
    [name] = names
    members = dict(inspect.getmembers(loaded[name], inspect.isfunction))
    hook_names = ["reset", "step" if is_environment else "get_reward"]
    # As a tool, `close` could take a door or a file.
    if is_environment or ("close" in members and len(inspect.signature(members["close"]).parameters) <= 1):
        hook_names.append("close")
    hooks = {"__init__": place_of(loaded[name])}
    hooks |= {hook: place_of(members[hook]) for hook in hook_names if hook in members}
    if is_environment:
        return Outline(class_name=name, is_environment=True, hooks=hooks)
    methods = [member for member in members if not member.startswith("_") and member not in hooks]
    if repeated := [method for method in methods if method in tools]:
        raise RolloutError(f"episodes.tools has {repeated[0]}, and so has its class {name}. Rename one.")
    tools |= {method: place_of(members[method]) for method in methods}
    return Outline(tools, class_name=name, hooks=hooks, methods=methods)
