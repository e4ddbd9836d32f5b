"""How often the built-in graders pay for right and for wrong answers of real datasets, and how fast."""

import argparse
import json
import random
import re
import signal
import time
from collections import Counter
from pathlib import Path

from rollout.rewards.built_in import gsm8k, math

CPU_SECONDS_PER_ANSWER = 3


class TooSlow(BaseException):
    """No Exception, as math-verify catches those."""


def read_answers(path: Path) -> list[str]:
    return [json.loads(line)["answer"] for line in path.read_text().splitlines()]


def grade_solutions(solutions: list[str]) -> None:
    finals = [int(solution.rpartition("####")[2].replace(",", "")) for solution in solutions]
    for reward in (gsm8k, math):
        start = time.process_time()
        right = sum(reward(text, str(final)) for text, final in zip(solutions, finals, strict=True))
        wrong = sum(reward(text, str(final + 1)) for text, final in zip(solutions, finals, strict=True))
        print(
            f"{reward.__name__}: of {len(solutions)} solutions, {right:.0f} earn their answer and "
            f"{wrong:.0f} a wrong one, in {time.process_time() - start:.2f} CPU seconds"
        )


def with_one_number_changed(answer: str, seed: int) -> str | None:
    numbers = list(re.finditer(r"\d+", answer))
    if not numbers:
        return None
    number = random.Random(f"{seed} {answer}").choice(numbers)
    return f"{answer[: number.start()]}{int(number[0]) + 1:0{len(number[0])}}{answer[number.end() :]}"


def outcome(given: str, answer: str) -> str:
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS_PER_ANSWER)
    try:
        return "paid" if math(rf"\boxed{{{given}}}", answer) else "unpaid"
    except TooSlow:
        return "too slow"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def grade_formulas(answers: list[str], seed: int) -> None:
    def stop(*_: object) -> None:
        raise TooSlow

    signal.signal(signal.SIGVTALRM, stop)
    math("x + x", "2x")  # the import must not count against an answer's time
    own: Counter[str] = Counter()
    changed: Counter[str] = Counter()
    for answer, rows in Counter(answers).items():
        own[outcome(answer, answer)] += rows
        if given := with_one_number_changed(answer, seed):
            result = outcome(given, answer)
            changed[result] += rows
            if result == "paid":
                print(json.dumps({"answer": answer, "paid for": given}), flush=True)
    print(f"math, against the answer itself: {dict(own)}")
    print(f"math, with one number changed: {dict(changed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--solutions", type=Path, help="JSON lines whose `answer` ends in '#### number'")
    parser.add_argument("--formulas", type=Path, help="JSON lines whose `answer` is LaTeX")
    parser.add_argument("--seed", type=int, default=0, help="chooses the number that is changed")
    arguments = parser.parse_args()
    if arguments.solutions:
        grade_solutions(read_answers(arguments.solutions))
    if arguments.formulas:
        grade_formulas(read_answers(arguments.formulas), arguments.seed)


if __name__ == "__main__":
    main()
