"""reward=code: finds the program in a reply, and runs it against the row's tests."""

import re
import textwrap
from collections.abc import Sequence

from rollout.chat.replies import DEFAULT_FORMAT, ReplyFormat
from rollout.episodes.episode import Verdict
from rollout.rewards.code_tests import Asserts, Calls, Streams, Tests, fenced_blocks
from rollout.sandbox import jobs
from rollout.sandbox.bubblewrap import last_line
from rollout.sandbox.runner import TIME_LIMIT, Job, Result, Runner

_DECIMAL = re.compile(r"[-+]?[0-9]*\.[0-9]+(?:[eE][-+]?[0-9]+)?")


def grade_program(
    runner: Runner, response: str, tests: Tests, reply_format: ReplyFormat = DEFAULT_FORMAT
) -> Verdict:
    """1 if it passes every test. Raises a SandboxError if that could not be found out."""
    text = _graded_text(response, reply_format)
    if isinstance(tests, Streams):
        return _grade_script(runner, _program(text, []), tests)
    if isinstance(tests, Calls):
        sources = [_program(text, [tests.name])]
        judge = Job(jobs.run_cases, {"name": tests.name, "cases": tests.cases})
    else:
        sources = _with_stub(_program(text, tests.names), tests)
        judge = Job(
            jobs.run_asserts, {"helpers": tests.helpers, "source": tests.source, "names": tests.names}
        )
    program = Job(jobs.answer_calls, {"sources": sources, "has_usual_names": isinstance(tests, Calls)})
    result = runner.run(judge, beside=program)
    if result.status == jobs.BROKEN:
        return Verdict(failure=f"cannot run the row's tests, as {last_line(result.stderr)}")
    if result.status == jobs.PASSED and not result.passed_limit:
        return _verdict(result, None)
    return _verdict(result, result.problem or "the tests ended early")


def _grade_script(runner: Runner, source: str, tests: Streams) -> Verdict:
    for number, (given, wanted) in enumerate(tests.cases, 1):
        result = runner.run(Job(jobs.run_script, {"source": source}, given))
        if result.problem or not _same_output(result.stdout, wanted):
            return _verdict(result, f"{result.problem or 'wrong output'} in test {number}")
    return _verdict(result, None)


def _verdict(result: Result, problem: str | None) -> Verdict:
    timed_out = (result.passed_limit or "").startswith(TIME_LIMIT)
    return Verdict(
        float(not problem), details={"outcome": problem or "passed", "timed_out": float(timed_out)}
    )


def _graded_text(response: str, reply_format: ReplyFormat) -> str:
    """Without thinking and tool calls, but with the indentation of its first line."""
    content = reply_format.graded_part(response).content
    before = response[: max(0, response.rfind(content))]
    indentation = before[len(before.rstrip(" \t")) :]
    text = (indentation + content).replace("\r\n", "\n")
    answers = text.split("<answer>")
    return answers[-1].partition("</answer>")[0] if len(answers) > 1 and "</answer>" in answers[-1] else text


def _program(text: str, names: Sequence[str]) -> str:
    """The last block that defines one of the names, since examples of its use often follow."""
    # With no block, a fence can only close one that the prompt opened.
    blocks = fenced_blocks(text) or [text.partition("\n```")[0]]
    defining = [block for block in blocks if any(_defines(block, name, r"[ \t]*") for name in names)]
    return (defining or blocks)[-1]


def _with_stub(code: str, tests: Asserts) -> list[str]:
    """A whole function replaces the prompt's, whose imports and helpers stay. Anything else is its body."""
    whole = textwrap.dedent(code)
    if not tests.stub or _defines(whole, tests.names[0], ""):
        return [tests.stub, whole]
    found = re.search(rf"(?ms)^def {tests.names[0]}\b.*?:\s*\n([ \t]+)", tests.stub)
    indentation = found[1] if found else "    "
    fits = re.match(rf"\n*{indentation}\S", code)
    return [tests.stub + (code if fits else textwrap.indent(whole, indentation))]


def _defines(code: str, name: str, indentation: str) -> bool:
    name = re.escape(name)
    return bool(re.search(rf"(?m)^{indentation}(?:(?:def|class) +{name}\b|{name} *= *lambda\b)", code))


def _same_output(printed: str, wanted: str) -> bool:
    ours, theirs = ([line.split() for line in text.split("\n") if line.strip()] for text in (printed, wanted))
    return len(ours) == len(theirs) and all(
        len(line) == len(expected) and all(map(_same_word, line, expected))
        for line, expected in zip(ours, theirs, strict=True)
    )


def _same_word(word: str, expected: str) -> bool:
    try:
        return word == expected or (
            bool(_DECIMAL.fullmatch(expected)) and jobs.is_close(float(word), float(expected))
        )
    except ValueError:
        return False
