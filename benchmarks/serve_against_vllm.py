"""`rollout serve` and `vllm serve` in turn, on real weights, each with its defaults.

python -m benchmarks.serve_against_vllm gsm8k/test.jsonl --vllm '/path/to/vllm serve'

Every sample is a chat request on a connection of its own, and each round has new questions.
"""

import argparse
import asyncio
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from benchmarks.real_speculation import INSTRUCTION
from benchmarks.speed_map.clients import send_all
from benchmarks.speed_map.versions import versions

HOST, SAMPLES, ROUNDS = "127.0.0.1", 8, 2
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
ON_THIS_MACHINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": HOST}
ON_THIS_MACHINE |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@contextmanager
def serving(command: list[str]) -> Iterator[int]:
    """Gives the port, which takes the place of PORT in the command."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [word.replace("PORT", str(port)) for word in command]
    began = time.perf_counter()
    server = subprocess.Popen(command, env=os.environ | ON_THIS_MACHINE, stdout=sys.stderr, process_group=0)
    try:
        while not is_healthy(port):
            if server.poll() is not None:
                raise subprocess.CalledProcessError(server.returncode, command)
            time.sleep(0.2)
        print(f"  started in {time.perf_counter() - began:.0f} s", flush=True)
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGINT)
        server.wait()


def is_healthy(port: int) -> bool:
    with suppress(OSError), urlopen(f"http://{HOST}:{port}/health"):
        return True
    return False


def measure(port: int, questions: Iterator[str], common: dict[str, Any], most_prompts: int) -> None:
    def send(prompts: int, options: dict[str, Any]) -> dict[str, float]:
        chats = [[{"role": "user", "content": text + INSTRUCTION}] for text in islice(questions, prompts)]
        bodies = [common | options | {"messages": chat} for chat in chats for _ in range(SAMPLES)]
        return asyncio.run(send_all(port, bodies, "/v1/chat/completions"))

    send(most_prompts, {"max_tokens": 64})  # warms up
    for prompts, options in ((2, {}), (most_prompts, {}), (most_prompts, STREAMED)):
        rounds = [send(prompts, options) for _ in range(ROUNDS)]
        tokens, seconds = (sum(each[key] for each in rounds) for key in ("tokens", "seconds"))
        clients = f"{prompts * SAMPLES} clients{', streamed' if options else ''}"
        print(f"  {clients}: {tokens:,} tokens in {seconds:.2f} s, {tokens / seconds:,.0f}/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--vllm", type=shlex.split, help="its command; without one, only ours runs")
    arguments = parser.parse_args()
    model, lines = arguments.model, arguments.questions.read_text("utf-8-sig").splitlines()
    commands = {"rollout": [sys.executable, "-m", "rollout", "serve", f"model.path={model}", "port=PORT"]}
    if arguments.vllm:
        commands["vLLM"] = [*arguments.vllm, model, f"--host={HOST}", "--port=PORT"]
    common = {"model": model, "temperature": 1, "max_tokens": arguments.max_tokens}
    print(versions())
    for name, command in commands.items():
        print(name, flush=True)
        with serving(command) as port:
            measure(port, (json.loads(line)["question"] for line in lines), common, arguments.prompts)


if __name__ == "__main__":
    main()
