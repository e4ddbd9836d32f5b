"""Finds a row's tests, in the shapes of MBPP, HumanEval, APPS and TACO. Nothing is run here."""

import ast
import builtins
import json
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from rollout.chat.conversations import unflattened
from rollout.data.examples import Example
from rollout.errors import RolloutError, list_some

logger = logging.getLogger(__name__)
SHAPES = "test_list, test with entry_point, or inputs and outputs under input_output or as the answer"
_FENCED = re.compile(
    r"^(?P<indent> *)```+ *(?P<language>[\w+#]*)[^\n`]*\n(?P<code>.*?)(?:(?P<end>```+) *$|\Z)", re.M | re.S
)


@dataclass(frozen=True)
class Asserts:
    source: str
    names: list[str]
    """What they take from the program."""
    helpers: str
    """Runs before them."""
    stub: str = ""
    """The prompt's code, which ends where the body of the first of `names` begins."""


@dataclass(frozen=True)
class Calls:
    name: str
    cases: list[tuple[list[Any], list[Any]]]
    """The arguments of each call, and the results that are right."""


@dataclass(frozen=True)
class Streams:
    cases: list[tuple[str, str]]
    """What the program reads, and what it must print."""


Tests = Asserts | Calls | Streams


class NoTests(RolloutError):
    """The message completes a sentence whose subject is the row."""


def tests_of(example: Example) -> Tests:
    for holder in _holders(example):
        if _parsed(holder.get("test_list")):
            return _from_test_list(holder)
        if holder.get("test") and holder.get("entry_point"):
            return _from_check(holder, example)
        if holder.get("inputs") is not None and holder.get("outputs") is not None:
            return _from_inputs(holder)
    raise NoTests("has no tests")


def with_tests(examples: Sequence[Example], needs_tests: Callable[[Example], bool]) -> list[Example]:
    """Leaves out the rows that need tests and have none, and names them."""
    kept, reasons = [], []
    for example in examples:
        try:
            if needs_tests(example):
                tests_of(example)
            kept.append(example)
        except NoTests as error:
            reasons.append(f"{example.origin} {error}")
    if reasons and not kept:
        raise RolloutError(
            f"reward=code needs {SHAPES}. {list_some(reasons, 3)}. The first row's keys are "
            f"{list(examples[0].row)}; data.answer_key can name the column of tests."
        )
    if reasons:
        logger.warning(
            "%d of %d rows are left out, as reward=code has no usable tests for them: %s.",
            *(len(reasons), len(examples), list_some(reasons)),
        )
    return kept


def fenced_blocks(text: str) -> list[str]:
    """Those of Python, or else those that name no language. A stop string may have cut the last fence."""
    tagged, untagged = [], []
    for block in _FENCED.finditer(text):
        code = re.sub(rf"(?m)^{block['indent']}", "", block["code"])
        if block["language"].lower() in ("python", "python3", "py"):
            tagged.append(code)
        elif not block["language"] and (block["end"] or not text[: block.start()].strip()):
            untagged.append(code)
    return tagged or untagged


def _holders(example: Example) -> Iterator[Mapping[str, Any]]:
    yield example.row
    answer = example.answer if example.ground_truth is None else example.ground_truth
    for stored in (example.row.get("input_output"), answer):
        value = _parsed(stored)
        if isinstance(value, dict):
            yield value
        elif isinstance(value, list) and all(isinstance(item, str) and "assert" in item for item in value):
            yield {"test_list": value}


def _from_test_list(holder: Mapping[str, Any]) -> Asserts:
    imports = _joined(_parsed(holder.get("test_imports")))
    # The set-up may use the program's classes.
    source = f"{_joined(holder.get('test_setup_code'))}\n{_joined(_parsed(holder['test_list']))}"
    tree = _tree(source)
    if not _asserts_at_once(tree):
        raise NoTests("has a test_list that asserts nothing")
    names, modules = _free_names(tree, _tree(imports))
    if not names:  # the task is then to write a function with a builtin's name, such as sum
        called = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
        names = sorted({node.id for node in called if isinstance(node, ast.Name)} & vars(builtins).keys())
        if len(names) != 1:
            raise NoTests("has a test_list that names no function of the program's")
    return Asserts(source, names, "\n".join([imports, *modules]))


def _from_check(holder: Mapping[str, Any], example: Example) -> Asserts:
    entry_point, source = str(holder["entry_point"]), _joined(holder["test"])
    if not entry_point.isidentifier():
        raise NoTests(f"has the entry_point {entry_point!r}, which is not a function's name")
    tree = _tree(source)
    if any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body):
        if not re.search(r"(?m)^check\(", source):
            source += f"\ncheck({entry_point})"
    elif not _asserts_at_once(tree):
        raise NoTests("has a test that neither defines check(candidate) nor asserts anything itself")
    # The tests get the prompt's own helpers, which a program could otherwise define to suit itself.
    stub = _stub(example, entry_point)
    names, modules = _free_names(tree, _tree(stub))
    names = [entry_point, *(name for name in names if name != entry_point)]
    return Asserts(source, names, "\n".join([stub, *modules]), stub)


def _stub(example: Example, entry_point: str) -> str:
    """The prompt if it is code that defines the function, or else such a block of it."""
    texts = [example.row.get("prompt"), *(message["content"] for message in example.messages)]
    for text in (each for each in texts if isinstance(each, str)):
        for code in (text, *fenced_blocks(text)):
            code = code.rstrip() + ('\n    """"""\n' if code.rstrip().endswith(":") else "\n")
            with suppress(NoTests):
                if any(getattr(node, "name", None) == entry_point for node in _tree(code).body):
                    return code
    return ""


def _from_inputs(holder: Mapping[str, Any]) -> Calls | Streams:
    inputs, outputs = _parsed(holder["inputs"]), _parsed(holder["outputs"])
    if not (isinstance(inputs, list) and isinstance(outputs, list) and 0 < len(inputs) == len(outputs)):
        raise NoTests("has no inputs, or not one output for each")
    if not (name := holder.get("fn_name")):
        cases = [(_joined(given), _joined(wanted)) for given, wanted in zip(inputs, outputs, strict=True)]
        if not any(wanted.strip() for _, wanted in cases):
            raise NoTests("has only empty outputs, which a program that does nothing would give")
        return Streams(cases)
    if all(isinstance(given, str) for given in inputs):  # as veRL has them: a line of JSON for each argument
        try:
            inputs = [[_json(line) for line in given.split("\n") if line.strip()] for given in inputs]
            outputs = [_json(wanted) if isinstance(wanted, str) else wanted for wanted in outputs]
        except (ValueError, RecursionError):
            raise NoTests("has inputs or outputs for its fn_name that are not JSON") from None
    if not all(isinstance(given, list) for given in inputs):
        raise NoTests("has an input for its fn_name that is not a list of arguments")
    # Some of APPS's sources put every result in a list of one, and nothing says which.
    may_be_wrapped = all(isinstance(wanted, list) and len(wanted) == 1 for wanted in outputs)
    right = [[wanted, *wanted] if may_be_wrapped else [wanted] for wanted in outputs]
    arguments = [[_with_integer_keys(argument) for argument in given] for given in inputs]
    return Calls(str(name), list(zip(arguments, right, strict=True)))


def _with_integer_keys(value: Any) -> Any:
    """JSON has made text of them."""
    if isinstance(value, dict) and all(re.fullmatch(r"-?[1-9][0-9]{0,99}|0", str(key)) for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def _free_names(tree: ast.Module, helpers: ast.Module) -> tuple[list[str], list[str]]:
    """The names that the program must define, and imports for the modules that the tests use unasked."""
    nodes = list(ast.walk(tree))
    if any(isinstance(node, ast.alias) and node.name == "*" for node in nodes):
        raise NoTests("has tests with `import *`, which hides what they need of the program")
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    free = used - _bound_names(tree) - _bound_names(helpers) - {*vars(builtins), "__file__"}
    owners = (node.value for node in nodes if isinstance(node, ast.Attribute))
    modules = free & {node.id for node in owners if isinstance(node, ast.Name)} & sys.stdlib_module_names
    return sorted(free - modules), [f"import {name}" for name in sorted(modules)]


def _bound_names(tree: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
                names.add(name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.alias(name=module, asname=alias):
                names.add(alias or module.partition(".")[0])
    return names


def _asserts_at_once(tree: ast.Module) -> bool:
    """Asserts in a function that only pytest or unittest would call would let any program pass."""
    statements = (node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef))
    return any(isinstance(node, ast.Assert) for statement in statements for node in ast.walk(statement))


def _tree(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as \d
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise NoTests(f"has tests that are not valid Python ({error})") from None


def _joined(value: Any) -> str:
    """Text, which may be stored as a list of its lines."""
    return "\n".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return _json(value)
    return unflattened(value)


def _json(text: str) -> Any:
    return json.loads(text, parse_int=lambda digits: int(Decimal(digits)))  # int() refuses 4,300 digits
