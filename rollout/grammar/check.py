"""Refuses a grammar before an engine meets it.

llguidance's limits do not bound its compiler: 5 kB of patternProperties take it 20 s, and a long chain of
$refs overflows its stack. So each new grammar is first compiled in a process of its own.
"""

import hashlib
import re
import signal
import subprocess
import sys
from pathlib import Path

from rollout.errors import RolloutError

MAX_GRAMMAR_LENGTH = 500_000
COMPILE_SECONDS = 2  # of CPU time, so that a busy machine refuses no more than an idle one
MOST_REMEMBERED = 100_000
_PLACE = re.compile(r"^at \d+\(\d+\): (?=failed to compile JSON)")  # in our Lark, and not in the schema
_passed: set[bytes] = set()


def require_compilable(grammar: str) -> None:
    if len(grammar) > MAX_GRAMMAR_LENGTH:
        raise refusal(f"it has {len(grammar)} characters, and the limit is {MAX_GRAMMAR_LENGTH}")
    source = grammar.encode()
    if (digest := hashlib.sha256(source).digest()) in _passed:
        return
    command = [sys.executable, "-P", str(Path(__file__).with_name("trial.py")), str(COMPILE_SECONDS)]
    # In a session of its own, Ctrl-C does not reach it.
    trial = subprocess.run(command, input=source, capture_output=True, start_new_session=True)
    if trial.returncode == -signal.SIGXCPU:
        raise refusal(f"it takes more than {COMPILE_SECONDS} s to compile")
    if trial.returncode < 0:
        raise refusal("it is nested too deeply, or is too large, to compile")
    if trial.returncode:
        raise RolloutError(
            f"The grammar compiler did not run: {trial.stderr.decode(errors='replace')[-500:]}"
        )
    if trial.stdout:
        raise refusal(trial.stdout.decode())
    if len(_passed) >= MOST_REMEMBERED:
        _passed.clear()
    _passed.add(digest)


def refusal(problem: str) -> RolloutError:
    return RolloutError(f"The schema or grammar cannot be used: {summary(problem)}.")


def summary(problem: str) -> str:
    """llguidance's message, without its listing of the grammar."""
    words = re.split(r"\n\s*\d+ \| |\n<non-verbose/>", _PLACE.sub("", problem))[0].split()
    text = " ".join(words).rstrip(".")
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
