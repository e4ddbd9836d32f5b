"""A verifiers environment with a harness and rewards of its own."""

import sys

import verifiers.v1 as vf

__all__ = ["SayOneHarness", "SayOneTaskset"]

PROGRAM = """
import json, sys, urllib.request
endpoint, secret, prompt = sys.argv[1:]
messages = [{"role": "user", "content": prompt}]
for _ in range(2):
    body = json.dumps({"model": "m", "messages": messages}).encode()
    headers = {"authorization": f"Bearer {secret}", "content-type": "application/json"}
    request = urllib.request.Request(f"{endpoint}/chat/completions", body, headers)
    answer = json.load(urllib.request.urlopen(request))
    messages += [answer["choices"][0]["message"], {"role": "user", "content": "Again"}]
"""


class SayOneHarness(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        return await runtime.run([sys.executable, "-IS", "-c", PROGRAM, endpoint, secret, data.prompt], {})


class SayOneData(vf.TaskData):
    bonus: float


class SayOneTask(vf.Task[SayOneData]):
    @vf.reward(weight=2.0)
    async def is_ascii(self, trace: vf.Trace) -> float:
        return float(trace.last_reply.isascii())

    @vf.reward(weight=1.0)
    async def bonus(self, trace: vf.Trace) -> float:
        return self.data.bonus


class SayOneConfig(vf.TasksetConfig):
    bonus: float = 0.0


class SayOneTaskset(vf.Taskset[SayOneTask, SayOneConfig]):
    def load(self):
        for number in range(100):
            yield SayOneTask(SayOneData(prompt=f"Q{number}", bonus=self.config.bonus), self.config.task)
