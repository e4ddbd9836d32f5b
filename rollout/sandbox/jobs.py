"""What a confined fork does: run a script, answer calls of a program's functions, or test those.

The tests have a sandbox of their own. The program gets only the arguments of each call, and the tests get
only plain data, or a `Remote` in place of any other object.
"""

import ast
import builtins
import importlib
import json
import linecache
import math
import operator
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import cache
from types import ModuleType
from typing import Any, NoReturn

from rollout.sandbox.plain_data import NotPlain, by_name, dumps, loads

LINE = 4
"""The descriptor of the socket between a program and its tests."""
PASSED, FAILED, BROKEN = 10, 11, 12
"""The exit statuses of tests. Broken ones could pass no program."""
TOLERANCE = 1e-6
FILE_NAME = "program.py"
USUAL_MODULES = ("typing", "math", "itertools", "functools", "collections", "heapq", "bisect", "string")
OPERATIONS = by_name(operator.call, operator.getitem, getattr, setattr, iter, next, len, bool)
# A test may expect one of these. Any other is raised as its nearest base among them.
ERRORS = by_name(
    *(ValueError, TypeError, KeyError, IndexError, AttributeError, AssertionError, ZeroDivisionError),
    *(OverflowError, NotImplementedError, RuntimeError, FileNotFoundError, OSError, Exception),
)


@cache
def usual_names() -> dict[str, Any]:
    """What LeetCode's starter code and solutions use without importing it."""
    names: dict[str, Any] = {name: importlib.import_module(name) for name in ("re", "sys", "random")}
    modules = {name: importlib.import_module(name) for name in USUAL_MODULES}
    for module in modules.values():
        public = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
        names |= {name: getattr(module, name) for name in public if not hasattr(builtins, name)}
    return names | modules


def run_script(source: str, shows_last_value: bool = False) -> None:
    """The interpreter then ends as it does after any script: it waits for threads, and flushes."""
    sys.argv = [FILE_NAME]
    linecache.cache[FILE_NAME] = (len(source), None, source.splitlines(keepends=True), FILE_NAME)
    names = _new_module("__main__")
    try:
        # Not ast.parse, whose own frame would stand in the traceback of a SyntaxError.
        tree: Any = compile(source, FILE_NAME, "exec", ast.PyCF_ONLY_AST) if shows_last_value else None
        if tree and tree.body and isinstance(tree.body[-1], ast.Expr):
            last = ast.Interactive([tree.body.pop()])
            exec(compile(tree, FILE_NAME, "exec"), names)
            exec(compile(last, FILE_NAME, "single"), names)
        else:
            exec(compile(source, FILE_NAME, "exec"), names)
    except Exception as error:
        assert error.__traceback__
        traceback.print_exception(type(error), error, error.__traceback__.tb_next)
        sys.exit(1)


def answer_calls(sources: list[str], has_usual_names: bool) -> NoReturn:
    """The program can change all of this, and gains nothing by it: it only chooses what the tests receive."""
    names = _new_module("solution")  # so that what stands under `if __name__ == "__main__"` is left out
    names.update(usual_names() if has_usual_names else {})
    objects: dict[int, Any] = {}

    def number_of(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    def load() -> None:
        for source in sources:
            exec(compile(source, FILE_NAME, "exec"), names)

    def find(name: str) -> Any:
        if name not in names and hasattr(names.get("Solution"), name):
            return getattr(names["Solution"](), name)
        if name not in names:
            raise NameError(f"the program does not define {name}")
        return names[name]

    operations: dict[str, Callable[..., Any]] = {**OPERATIONS, "load": load, "find": find}
    with open(LINE, "rb") as requests, open(LINE, "wb", closefd=False) as answers:
        for request in requests:
            operation, arguments, keywords = loads(request, objects.__getitem__)
            try:
                result = operations[operation](*arguments, **keywords)
                # One that returns nothing may have done its work on its arguments.
                answer = dumps([None, result, arguments if result is None else []], number_of)
            except Exception as error:
                bases = [kind.__name__ for kind in type(error).__mro__]
                answer = dumps([bases, f"{bases[0]}: {error}", []])
            answers.write(answer)
            answers.flush()
    os._exit(0)


class Program:
    """The tests' end of the line."""

    def __init__(self) -> None:
        self.call_count = 0
        self._answers = open(LINE, "rb")  # noqa: SIM115
        self._requests = open(LINE, "wb", closefd=False)  # noqa: SIM115
        self._remote = cache(lambda number: Remote(self, number))

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        """What is no fair answer ends the tests at once, so that no `except` of theirs can excuse it."""
        try:
            request = dumps([operation, arguments, keywords], Remote.number_of)
        except NotPlain as error:
            _end(BROKEN, f"they pass {error} to the program, which can be given only plain data")
        self.call_count += operation == "call"
        try:
            self._requests.write(request)
            self._requests.flush()
            error_names, result, changed = loads(self._answers.readline(), self._remote)
            if not error_names:
                for argument, now in zip(arguments, changed if result is None else [], strict=False):
                    _change(argument, now)
                return result
            kinds = ERRORS | ({"StopIteration": StopIteration} if operation == "next" else {})
            raised = next(kinds[name] for name in error_names if name in kinds)(str(result))
        except Exception:
            _end(FAILED, "it ended, or gave no answer that could be read")
        raise raised


class Remote:
    """An object that stays with the program. It equals only itself, and has no order and no arithmetic."""

    def __init__(self, program: Program, number: int) -> None:
        vars(self).update(_program=program, _number=number)

    @staticmethod
    def number_of(value: Any) -> int:
        if not isinstance(value, Remote):
            raise NotPlain(f"a {type(value).__name__}")
        return value._number

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._program.ask("call", self, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # through such a hook, numpy would let the program make a comparison
            raise AttributeError(name)
        return self._program.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._program.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._program.ask("getitem", self, key)

    def __iter__(self) -> Iterator[Any]:
        return self._program.ask("iter", self)

    def __next__(self) -> Any:
        return self._program.ask("next", self)

    def __len__(self) -> int:
        return self._program.ask("len", self)

    def __bool__(self) -> bool:
        return self._program.ask("bool", self)


def run_asserts(helpers: str, source: str, names: list[str]) -> NoReturn:
    """`names` are taken from the program. All else is the tests' own, such as `helpers` and the builtins."""
    own = _new_module("__main__")
    random.seed(0)  # so that every sample of a row gets the same tests
    try:
        exec(compile(helpers, "helpers.py", "exec"), own)
    except Exception as error:
        _end(BROKEN, f"they raise {error!r} before the program is called")

    def test(program: Program) -> None:
        own.update({name: program.ask("find", name) for name in names})
        exec(compile(source, "tests.py", "exec"), own)

    _judge(test, source.split("\n"))


def run_cases(name: str, cases: list[tuple[list[Any], list[Any]]]) -> NoReturn:
    """Each case has the arguments of a call, and the results that are right."""

    def test(program: Program) -> None:
        for number, (arguments, right) in enumerate(cases, 1):
            result = program.ask("find", name)(*arguments)
            if not any(_matches(result, expected) for expected in right):
                _end(FAILED, f"wrong result in test {number}")

    _judge(test, [])


def is_close(value: float, expected: float) -> bool:
    return math.isclose(value, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def _judge(test: Callable[[Program], None], lines: list[str]) -> NoReturn:
    program = Program()
    try:
        program.ask("load")
        test(program)
    except ImportError as error:  # a program's own arrives as an Exception
        _end(BROKEN, f"they cannot import what they need: {error} (see code.packages)")
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        places = [lines[line - 1].strip() for frame, line in frames if frame.f_code.co_filename == "tests.py"]
        _end(FAILED, " at ".join([str(error)[:200] or type(error).__name__, *places[-1:]]))
    if not program.call_count:
        _end(BROKEN, "they never call the program")
    _end(PASSED, "passed")


def _matches(result: Any, expected: Any) -> bool:
    """`expected` was stored as JSON, which has no tuples and only text for keys."""
    if isinstance(expected, list):
        is_sequence = isinstance(result, list | tuple)
        return is_sequence and len(result) == len(expected) and all(map(_matches, result, expected))
    if isinstance(expected, dict) and isinstance(result, dict):
        items = {key if isinstance(key, str) else json.dumps(key): item for key, item in result.items()}
        return items.keys() == expected.keys() and all(_matches(items[key], expected[key]) for key in items)
    if isinstance(expected, float) and isinstance(result, int | float):
        return is_close(result, expected)
    return (result == expected) is True


def _change(argument: Any, now: Any) -> None:
    if isinstance(argument, list | bytearray):
        argument[:] = now
    elif isinstance(argument, dict | set):
        argument.clear()
        argument.update(now)


def _new_module(name: str) -> dict[str, Any]:
    module = sys.modules[name] = ModuleType(name)
    return vars(module)


def _end(status: int, outcome: str) -> NoReturn:
    os.write(2, f"\n{' '.join(outcome.split())[:400]}".encode(errors="replace"))
    os._exit(status)
