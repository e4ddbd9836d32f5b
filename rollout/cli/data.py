"""`rollout data`: prints a dataset's rows as training reads them."""

import json
import os
import sys

from rollout.tasks.data.examples import read_examples


def data(source: str, prompt_key: str | None, answer_key: str | None) -> None:
    try:
        for example in read_examples(source, prompt_key, answer_key):
            print(
                json.dumps({"prompt": example.prompt, "answer": example.answer})
            )  # escaped, so it stays text
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
