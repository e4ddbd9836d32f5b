"""Sends each JSON body on stdin to a route at a loopback port, all at once, each on a connection.

While the clock runs it only moves bytes: an HTTP library would cost more than the server does.
"""

import asyncio
import json
import re
import sys
import time
from typing import Any


async def send_all(port: int, bodies: list[Any], route: str = "/v1/completions") -> dict[str, float]:
    head = f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n".encode()
    head += b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    contents = [json.dumps(body).encode() for body in bodies]
    connections = [await asyncio.open_connection("127.0.0.1", port) for _ in bodies]

    started, cpu_started = time.perf_counter(), time.process_time()
    for (_, writer), content in zip(connections, contents, strict=True):
        writer.write(head % len(content) + content)
    answers = await asyncio.gather(*(reader.read() for reader, _ in connections))
    times = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - cpu_started}
    return times | {"tokens": sum(map(_tokens_in, answers))}


def _tokens_in(answer: bytes) -> int:
    if not (usage := re.search(rb'"completion_tokens": ?(\d+)', answer)):
        raise RuntimeError(f"An answer has no usage: {answer[-500:]!r}")
    return int(usage[1])


if __name__ == "__main__":
    print(json.dumps(asyncio.run(send_all(int(sys.argv[1]), json.load(sys.stdin)))))
