"""Finds what the `reward` setting names. The driver reads a user's file, and only scorers run it."""

import hashlib
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from rollout.errors import RolloutError, list_some
from rollout.tasks.rewards.built_in import BUILT_IN

VERL_DEFAULT_NAME = "compute_score"


@dataclass(frozen=True)
class RewardSource:
    setting: str
    name: str
    """In metrics and saved samples."""
    weight: float
    path: Path | None = None
    code: bytes = b""
    """As it was at the start, so that a scorer on any node, or a later one, runs the same."""

    @property
    def is_built_in(self) -> bool:
        return self.setting in BUILT_IN

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.code).hexdigest()


def find_rewards(settings: Sequence[str], weights: Sequence[float] | None) -> list[RewardSource]:
    sources: list[RewardSource] = []
    for setting, weight in zip(settings, weights or [1.0] * len(settings), strict=True):
        setting = f"{setting}:{VERL_DEFAULT_NAME}" if setting.endswith(".py") else setting
        place, _, name = setting.rpartition(":")
        if setting not in BUILT_IN and not (place and name.isidentifier()):
            raise RolloutError(
                f"reward must be one of {', '.join(BUILT_IN)}, or FILE.py:FUNCTION, not {setting!r}."
            )
        if any(each.name == name for each in sources):
            name = f"{name}_{len(sources) + 1}"
        path = Path(place).expanduser().absolute() if place.endswith(".py") else None
        sources.append(RewardSource(setting, name, weight, path, _read_code(path) if path else b""))
    return sources


def _read_code(path: Path) -> bytes:
    try:
        code = path.read_bytes()
        compile(code, path, "exec")
    except OSError as error:
        raise RolloutError(f"Cannot read the reward file {path}: {error.strerror}. Check the path.") from None
    except (SyntaxError, ValueError) as error:
        raise RolloutError(f"{path} is not valid Python in UTF-8: {error}.") from None
    return code


def load_function(source: RewardSource) -> Callable[..., Any]:
    """A class, such as one of ms-swift's, is built without arguments."""
    name = source.setting.rpartition(":")[2]
    try:
        if source.path is None:
            found = pkgutil.resolve_name(source.setting)
        elif (found := getattr(module := _run_file(source, source.path), name, None)) is None:
            own = [key for key, each in vars(module).items() if inspect.getmodule(each) is module]
            raise RolloutError(f"{source.path} has no {name!r}. It defines: {list_some(own) or 'nothing'}.")
        found = found() if inspect.isclass(found) else found
    except RolloutError:
        raise
    except (Exception, SystemExit) as error:
        raise RolloutError(f"The reward {source.setting} did not load: {describe(error)}.") from None
    if not callable(found):
        raise RolloutError(f"The reward {source.setting} is a {type(found).__name__}, not a function.")
    return found


def _run_file(source: RewardSource, path: Path) -> ModuleType:
    name = f"reward_{hashlib.sha256(bytes(path) + source.code).hexdigest()[:12]}"
    if name not in sys.modules:
        # On another node, Ray unpacks a job's working directory under another path.
        path = path if path.exists() else Path(source.setting.rpartition(":")[0]).absolute()
        sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(source.code, path, "exec", dont_inherit=True), vars(module))
    return sys.modules[name]


def describe(error: BaseException) -> str:
    """One line, with the innermost place that is in a reward file, or else the innermost of all."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [each for each in frames if each[0].f_globals.get("__name__", "").startswith("reward_")]
    frame, line = (own or frames)[-1]
    message = " ".join(str(error).split())[:300]
    return f"{type(error).__name__}: {message} ({Path(frame.f_code.co_filename).name}, line {line})"
