"""A program that compiles the grammar on its standard input, and prints what is wrong with it."""

import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import stack_size

from llguidance import LLMatcher

STACK_BYTES = 2**21  # a quarter of a usual thread's, so that what fits here fits in the engine
MEMORY_BYTES = 2**31


def main(seconds: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    stack_size(STACK_BYTES)
    grammar = LLMatcher.grammar_from_lark(sys.stdin.buffer.read().decode())
    sys.stdout.buffer.write(
        ThreadPoolExecutor().submit(LLMatcher.validate_grammar, grammar).result().encode()
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
