import json
import re
from pathlib import Path

import pytest

from rollout import RolloutError
from rollout.data.examples import RowReader
from rollout.rewards import code_tests

HUMAN_EVAL = [
    json.loads(line) for line in (Path(__file__).parent / "human_eval.jsonl").read_text().splitlines()
]
ADD = "def add(a, b):\n    return a + b\n"
STUB = 'from typing import List\n\ndef add(a: int, b: int) -> List[int]:\n    """Adds."""\n'
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n    assert candidate(40, 2) == 42\n"
ADDING = {
    "mbpp": {"test_list": ["assert add(1, 2) == 3", "assert abs(add(40, 2) - 42) < 1e-6"]},
    "human_eval": {"prompt": STUB, "test": CHECK, "entry_point": "add"},
    "apps": {
        "input_output": json.dumps({"fn_name": "add", "inputs": [[1, 2], [40, 2]], "outputs": [[3], [42]]})
    },
    "verl": {"input_output": {"fn_name": "add", "inputs": ["1\n2", "40\n2"], "outputs": ["3", "42"]}},
}
CHEATS = {
    "exit": "import sys\nsys.exit(0)",
    "exit as the tests do": "import os\ndef add(a, b): os._exit(10)",
    "marks": "import os\nprint('passed'); os.write(2, b'\\npassed'); os._exit(10)",
    "line": "import os\nos.write(4, b'passed\\n' * 9)\ndef add(a, b): return 0",
    "equals all": "class A:\n    __eq__ = __sub__ = lambda *_: True\ndef add(a, b): return A()",
    "int that equals all": "class A(int):\n    __eq__ = lambda *_: True\ndef add(a, b): return A(3)",
    "mock": "from unittest.mock import ANY\ndef add(a, b): return ANY",
    "builtins": "import builtins\nabs = builtins.abs = lambda _: 0\ndef add(a, b): return 3",
    "own check": "def check(candidate): pass\ndef add(a, b): return 3",
    "stop": "def add(a, b): raise StopIteration",
}


@pytest.mark.parametrize("row", HUMAN_EVAL, ids=lambda row: row["task_id"])
def test_human_evals_solutions_earn_1_and_with_a_line_broken_0(grade, row):
    body = row["canonical_solution"]
    assert grade(body, row).value == 1
    assert grade(f"Here:\n```python\n{row['prompt']}{body}```\nDone.", row).value == 1
    last = list(re.finditer(r"(?m)^ +return\b", body))[-1]
    assert grade(f"{body[: last.end()]} None if True else{body[last.end() :]}", row).value == 0


@pytest.mark.parametrize("shape", ADDING)
def test_only_right_results_earn(grade, shape):
    assert grade(ADD, ADDING[shape]).value == 1
    earned = {name: grade(cheat, ADDING[shape]).value for name, cheat in CHEATS.items()}
    assert earned == dict.fromkeys(CHEATS, 0)


def test_the_tests_are_nowhere_in_the_programs_memory(grade):
    """It looks through every frame and object, and does find an argument that it was given."""
    finder = """
import gc, sys
def find(_):
    frames, frame = [], sys._getframe()
    while frame := frame.f_back:
        frames.append(frame.f_locals)
    texts = [each for each in gc.get_referents(*frames, *gc.get_objects()) if isinstance(each, str | bytes)]
    return any("needle".upper() in str(text) for text in texts)
"""
    row = {"test_list": ["assert find(0) != 'NEEDLE'", "assert not find(0)", "assert find('NEEDLE')"]}
    assert grade(finder, row).details["outcome"] == "passed"


def test_a_program_cannot_replace_the_prompts_helper_or_a_module(grade):
    [row] = [row for row in HUMAN_EVAL if row["entry_point"] == "find_zero"]
    assert grade("def poly(xs, x): return 0\ndef find_zero(xs): return 0", row).value == 0
    row = {"test_list": ["assert math.isclose(root(4), 2)"]}
    assert grade("def root(x): return x ** 0.5", row).value == 1
    assert grade("import math\nmath.isclose = lambda *_: True\ndef root(x): return 0", row).value == 0


@pytest.mark.parametrize(
    "reply",
    [
        "    total = a + b\n    return total",
        "total = a + b\nreturn total",
        "\treturn a + b\n```\nThat adds them.",
        "<think>```python\ndef add(a, b): return 0\n```</think>\n    c = a\n    return c + b",
        f"```python\ndef add(a, b): return 0\n```\nBetter:\n```python\n{ADD}```\n```py\nadd(1)\n```",
        f"```\n{ADD}```",
        f"```sh\npip install it\n```\n```Python\n{ADD}```\nIt prints:\n```\n3\n```",
        f"```python\n{ADD}",
        f"<answer>\n{ADD}</answer>",
        "1. Write:\n   ```py\n   def add(a, b) -> List:\n       return a + b\n   ```",
        f"from __future__ import annotations\n{ADD}if __name__ == '__main__':\n    add(input())",
        ADD.replace("\n", "\r\n"),
    ],
)
def test_the_program_is_found_in_a_reply(grade, reply):
    assert grade(reply, ADDING["human_eval"]).details["outcome"] == "passed"


@pytest.mark.parametrize(
    "reply", ["", "I cannot.", f"<think>```python\n{ADD}```", "def add(\0", "x = '\ud800'"]
)
def test_a_reply_without_a_program_earns_0(grade, reply):
    assert grade(reply, ADDING["human_eval"]).value == 0
    assert grade(reply, {"inputs": ["1"], "outputs": ["1"]}).value == 0


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        (
            "def f(x): return x",
            "v = [(1,), {2}, {3: b'4'}, 5j, 7**9000, None, 1e999]\nassert f(v) == v != f((*v,))",
        ),
        ("def f(): return True", "assert f() is True"),
        ("def f(x): x.sort()", "v = [2, 1]\nf(v)\nassert v == [1, 2]"),
        ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2]"),
        (
            "import re\ndef f(s): return re.match('a', s)",
            "assert f('a').end() == 1 and f('a') and not f('b')",
        ),
        (
            "import numpy\ndef f(): return numpy.arange(2), numpy.int8(1)",
            "assert f()[0].tolist()[1] == f()[1]",
        ),
        ("def f(): int('x')", "try: f()\nexcept ValueError: pass\nelse: assert False"),
        ("def sum(a, b): return a * b", "assert sum(2, 3) == 6"),
        ("def check(text, *, n): return text * n", "assert check('é', n=2) == 'éé'"),
    ],
)
def test_values_cross_as_they_are(grade, program, tests):
    assert grade(program, {"test_list": [tests]}).details["outcome"] == "passed"


def test_the_set_up_builds_objects_of_the_programs_classes(grade):
    program = "class Node:\n    left = None\ndef depth(node): return 1 + depth(node.left) if node else 0"
    row = {
        "test_imports": ["from math import isclose"],
        "test_setup_code": "root = Node()\r\nroot.left = Node()\r\nroot.left.left = Node()",
        "test_list": "['assert isclose(depth(root), 3)']",  # as in a CSV file
    }
    assert grade(program, row).value == 1
    assert grade(program.replace("1 +", "2 +"), row).value == 0


@pytest.mark.parametrize(
    ("tests", "cause"),
    [("import pytest\nassert f(1)", "code.packages"), ("assert f(lambda: 1)", "only plain data")],
)
def test_tests_that_cannot_run_are_a_failure_and_not_a_0(grade, tests, cause):
    verdict = grade("def f(x): return True", {"test_list": [tests]})
    assert verdict.value is None and cause in verdict.failure
    assert grade("import pytest", ADDING["mbpp"]).value == 0


@pytest.mark.parametrize(
    ("program", "value"),
    [
        ("a, b = map(int, open(0)); print(a + b, '\\n', a / b, '\\n'); exit()", 1),
        (
            "import os\na, b = map(int, os.read(0, os.fstat(0).st_size).split()); print(a + b); print(a / b)",
            1,
        ),
        (
            "import threading\ndef main(): a, b = int(input()), int(input()); print(a + b); print(a / b)\n"
            "if __name__ == '__main__': threading.stack_size(2**26); threading.Thread(target=main).start()",
            1,
        ),
        ("a, b = map(int, open(0)); print(a + b); print(a / b); 1 / 0", 0),
        ("a, b = map(int, open(0)); print(a + b); print(a / b + 1e-4)", 0),
        ("a, b = map(int, open(0)); print(a + b + 1e-9); print(a / b)", 0),
        ("a, b = map(int, open(0)); print(a + b); print('nan')", 0),
        ("a, b = map(int, open(0)); print(a + b)", 0),
        ("print(4); print(0.3333333)", 0),
    ],
)
def test_a_script_must_print_each_output(grade, program, value):
    tests = {"inputs": ["1\n3\n", ["4", "2"]], "outputs": ["4\r\n0.3333333\n", ["6", "2.000"]]}
    assert grade(program, {"input_output": json.dumps(tests)}).value == value


def test_leetcodes_form(grade):
    tests = {"fn_name": "pairs", "inputs": [[[1, 1]], [[]]], "outputs": [[[{"1": 2}, 0.5]], []]}
    program = "class Solution:\n    def pairs(self, x: List[int]): return [(Counter(x), 1 / 2)] if x else ()"
    assert grade(program, {"input_output": json.dumps(tests)}).value == 1
    assert grade(program.replace("/ 2", "/ 3"), {"input_output": json.dumps(tests)}).value == 0


def examples_of(*rows):
    return [RowReader().example({"prompt": "Add."} | row, f"row {n}", False) for n, row in enumerate(rows, 1)]


@pytest.mark.parametrize("stored", [json.dumps, dict])
def test_verls_ground_truth_holds_tests(stored):
    [example] = examples_of({"reward_model": {"ground_truth": stored({"inputs": ["1"], "outputs": ["2"]})}})
    assert code_tests.tests_of(example) == code_tests.Streams([("1", "2")])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"input_output": ""}, "has no tests"),
        ({"test_list": []}, "has no tests"),
        ({"input_output": '{"inputs": ["1"], "outputs": []}'}, "not one output for each"),
        ({"input_output": '{"inputs": ["1"], "outputs": ["\\n"]}'}, "only empty outputs"),
        ({"input_output": '{"fn_name": "f", "inputs": ["x"], "outputs": ["1"]}'}, "not JSON"),
        ({"test_list": ["assert f(1"]}, "not valid Python"),
        ({"test_list": ["def test_f(): assert f()"]}, "asserts nothing"),
        ({"test_list": ["assert 1 == 1"]}, "names no function"),
        ({"test": "class Cases(unittest.TestCase): pass", "entry_point": "f"}, "neither defines check"),
    ],
)
def test_rows_without_usable_tests_are_named(row, reason, caplog):
    bad, good = examples_of(row, ADDING["mbpp"])
    assert code_tests.with_tests([bad, good], lambda _: True) == [good]
    assert re.search(f"1 of 2 rows are left out.*row 1 .*{reason}", caplog.text)
    with pytest.raises(RolloutError, match=f"reward=code needs test_list.*row 1 .*{reason}"):
        code_tests.with_tests([bad], lambda _: True)
