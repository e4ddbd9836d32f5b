"""Finds a user's function or class. The driver only reads the file; other processes run it."""

import hashlib
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from rollout.errors import RolloutError, list_some
from rollout.redaction.secret_values import mask

MODULE_PREFIX = "rollout_user_"


@dataclass(frozen=True)
class UserCode:
    kind: str
    """What it is for, in messages."""
    setting: str
    path: Path | None = None
    source: bytes = b""
    """As it was at the start, so that a process on any node, or a later one, runs the same."""

    @property
    def name(self) -> str:
        return self.setting.rpartition(":")[2]

    def load(
        self, build_classes: bool = False, keywords: Mapping[str, Any] | None = None
    ) -> Callable[..., Any]:
        """`keywords` go to the constructor of a class that is built."""
        try:
            if self.path is None:
                found = pkgutil.resolve_name(self.setting)
            elif (found := getattr(module := self._run_file(self.path), self.name, None)) is None:
                own = [key for key, each in vars(module).items() if inspect.getmodule(each) is module]
                raise RolloutError(
                    f"{self.path} has no {self.name!r}. It defines: {list_some(own) or 'nothing'}."
                )
            if build_classes and inspect.isclass(found):
                found = self._build(found, keywords or {})
        except RolloutError:
            raise
        except (Exception, SystemExit) as error:
            raise RolloutError(f"The {self.kind} {self.setting} did not load: {describe(error)}.") from None
        if not callable(found):
            raise RolloutError(f"The {self.kind} {self.setting} is a {type(found).__name__}, not a function.")
        return found

    def _build(self, own_class: type, keywords: Mapping[str, Any]) -> Any:
        try:
            return own_class(**keywords)
        except TypeError as error:
            if len(traceback.extract_tb(error.__traceback__)) > 1:  # from inside its constructor
                raise
            raise RolloutError(
                f"The {self.kind} {self.setting} ({place_of(own_class)}) cannot be built: {error}."
            ) from None

    def _run_file(self, path: Path) -> ModuleType:
        name = MODULE_PREFIX + hashlib.sha256(bytes(path) + self.source).hexdigest()[:12]
        if name not in sys.modules:
            # On another node, Ray unpacks a job's working directory under another path.
            path = path if path.exists() else Path(self.setting.rpartition(":")[0]).absolute()
            sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = str(path)
            exec(compile(self.source, path, "exec", dont_inherit=True), vars(module))
        return sys.modules[name]


@dataclass(frozen=True)
class Parameters:
    """Those of a user's function or class that can be given by keyword."""

    names: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    takes_any_name: bool = False

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Parameters":
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # it is not written in Python
            return cls()
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        return cls(
            names=tuple(each.name for each in named),
            required=tuple(each.name for each in named if each.default is each.empty),
            takes_any_name=any(each.kind == each.VAR_KEYWORD for each in parameters),
        )

    def select(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        """The offered keywords that it takes."""
        return {name: value for name, value in offered.items() if self.takes_any_name or name in self.names}


def find_code(kind: str, setting: str, forms: str) -> UserCode:
    """`forms` says what the setting may be, should it be neither FILE.py:NAME nor MODULE:NAME."""
    place, _, name = setting.rpartition(":")
    if not (place and name.isidentifier()):
        raise RolloutError(f"{forms}, not {setting!r}.")
    if not place.endswith(".py"):
        return UserCode(kind, setting)
    path = Path(place).expanduser().absolute()
    try:
        source = path.read_bytes()
        compile(source, path, "exec")
    except OSError as error:
        raise RolloutError(f"Cannot read the {kind} file {path}: {error.strerror}. Check the path.") from None
    except (SyntaxError, ValueError) as error:
        raise RolloutError(f"{path} is not valid Python in UTF-8: {error}.") from None
    return UserCode(kind, setting, path, source)


def describe(error: BaseException) -> str:
    """One line, with the innermost place that is in a user's file, or else the innermost of all."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [each for each in frames if each[0].f_globals.get("__name__", "").startswith(MODULE_PREFIX)]
    frame, line = (own or frames)[-1]
    message = " ".join(mask(str(error)).split())[:300]  # masked first, as the cut may fall inside a key
    return f"{type(error).__name__}: {message} ({Path(frame.f_code.co_filename).name}, line {line})"


def place_of(function: Callable[..., Any]) -> str:
    """Where a function, a class or a callable object is defined, as "FILE.py, line N"."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return place_of(function.func)
    if not inspect.isroutine(function):
        own_class = function if inspect.isclass(function) else type(function)
        names = ("__init__", "__call__") if function is own_class else ("__call__",)
        methods = (getattr(own_class, name, None) for name in names)
        function = inspect.unwrap(next(filter(inspect.isfunction, methods), function))
    code = getattr(function, "__code__", None)
    return f"{Path(code.co_filename).name}, line {code.co_firstlineno}" if code else "no Python source"
