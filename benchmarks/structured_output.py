"""Tokens a second with none, some and all of a batch under a JSON schema.

python benchmarks/structured_output.py MODEL
"""

import argparse
import time

from rollout import Engine, SamplingParams

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}},
    "required": ["name", "age", "story"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 100}  # so that no sample ends early
GROUP = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=256)
    options = parser.parse_args()
    question = "List {} people in JSON, each with a name, an age and a story."
    prompts = [[{"role": "user", "content": question.format(100 + each)}] for each in range(options.prompts)]
    plain = SamplingParams(n=GROUP, max_tokens=options.tokens, seed=0, ignore_eos=True)
    held = SamplingParams(n=GROUP, max_tokens=options.tokens, seed=0, json_schema=SCHEMA)
    with Engine(options.model, max_model_len=options.tokens + 256, speculation="off") as engine:
        engine.generate(prompts[:2], [plain, held])  # compiles the kernels and the grammar
        for count in (0, 1, len(prompts) // 2, len(prompts)):
            engine.reset_prefix_cache()
            started = time.perf_counter()
            groups = engine.generate(prompts, [held] * count + [plain] * (len(prompts) - count))
            tokens = sum(len(sample.token_ids) for group in groups for sample in group.samples)
            rate = tokens / (time.perf_counter() - started)
            print(f"{count * GROUP} of {len(prompts) * GROUP} samples under the schema: {rate:.0f} tokens/s")


if __name__ == "__main__":
    main()
