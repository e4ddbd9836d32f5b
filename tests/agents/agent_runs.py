"""A tiny model that calls tools, and agents' episodes on it without Ray."""

import json
import random
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.agents import start_agents
from rollout.controller.launch import prepare
from rollout.controller.open_groups import OpenGroups
from rollout.engine.step_loop import StepLoop
from tests.models import byte_tokenizer, load_reference, save_tiny_model

# As Qwen3's, it shows only the reasoning that follows the last question.
TEMPLATE = (
    "{% if tools %}{% for tool in tools %}{{ tool.function.name }} {% endfor %}{% endif %}"
    "{% for each in messages %}<s>{{ each.role }}:"
    "{% if each.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ each.reasoning_content }}</think>{% endif %}{{ each.content }}"
    "{% for call in each.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
# The template would write these with spaces.
ADD = '<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>'
HAND_OFF = '<tool_call>{"name":"transfer_to_b","arguments":{}}</tool_call>'


def save_model_with_template(folder):
    save_tiny_model(folder, "qwen3", max_position_embeddings=1024)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def save_tool_user(folder):
    """It hands off if it can, then adds, and then says 1 or 2 at random."""
    tokenizer, model = byte_tokenizer(), load_reference(save_model_with_template(folder))
    asked = "<s>system:S</s><s>user:Q</s><s>assistant:"
    handed = '<tool_call>{"name": "transfer_to_b", "arguments": {}}</tool_call></s><s>tool:{"assistant": "b"}'
    added = [f"{ADD}</s>", "<s>tool:2</s><s>assistant:", "DIGIT</s>"]
    scripts = [
        [f"transfer_to_b {asked}", f"{HAND_OFF}</s>"],
        [f"add {asked}", *added],
        [f"add {asked}{handed}</s><s>assistant:", *added],
    ]
    rng, steps = random.Random(0), 150
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 5e-3 * min(1, 2 - 2 * step / steps)
        optimizer.zero_grad()
        for script in scripts:
            ids, labels = [], []
            for place, text in enumerate(script):
                part = tokenizer.encode(text.replace("DIGIT", rng.choice("12")), add_special_tokens=False)
                ids, labels = ids + part, labels + (part if place % 2 else [-100] * len(part))
            model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


class OneReplica:
    """An `Engine` with the keywords of `RolloutWorkers`. It keeps what was submitted."""

    def __init__(self, engine):
        self.engine, self.abort, self.submitted = engine, engine.abort, []

    def submit(self, prompt, params, *, first_sample, begun, affinity):
        self.submitted.append(SimpleNamespace(prompt=prompt, params=params, begun=begun))
        return self.engine.submit(prompt, params, first_sample=first_sample, begun=begun)

    def step(self, *, run_ahead):
        return self.engine.step()


class AgentRun:
    def __init__(self, config, task, agents):
        self.config, self.problems, self.agents = config, task.train, agents

    def open(self, *cases, n=1):
        """A group for each of these rows."""
        groups, problems = OpenGroups(agents=self.agents), {p.example.row["case"]: p for p in self.problems}
        for number, case in enumerate(cases):
            groups.add(number, problems[case], self.config.sampling.params(n=n, seed=number), version=0)
        return groups

    def play(self, engine, *cases, n=1):
        groups = self.open(*cases, n=n)
        groups.run(StepLoop(engine), len(cases))
        return [episode for group in groups.take(len(cases)).values() for episode in group.episodes]


@contextmanager
def agent_run(model, folder, agent, cases, *overrides):
    """Each row has one of `cases`."""
    (folder / "train.jsonl").write_text("\n".join(json.dumps({"case": case}) for case in cases))
    (folder / "val.jsonl").write_text(json.dumps({"case": "held out"}))
    data = [f"data.train={folder / 'train.jsonl'}", f"data.val={folder / 'val.jsonl'}"]
    settings = [f"model.path={model}", "device=cpu", f"episodes.agent={agent}", *data, *overrides]
    config, task = prepare(load_config("train", TrainConfig, settings))
    with start_agents(config, task) as agents:
        yield AgentRun(config, task, agents)
