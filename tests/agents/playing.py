"""Runs real episodes, with written replies in place of a model's."""

import json
from contextlib import contextmanager

from rollout import Sample
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare
from rollout.controller.open_groups import OpenGroups
from rollout.engine.step_loop import StepLoop
from rollout.episodes.dialogue import start_dialogue
from tests.agents.scripted import Reciting
from tests.models import EOS


def play(dialogue, problems, params, reply):
    """Whole episodes without an engine, a list for each problem. `reply(group, sample)` is the next text."""
    engine = Reciting(lambda *key: Sample([5, EOS], [-1.0] * 2, [0] * 2, reply(*key), "stop"))
    groups = OpenGroups(dialogue)
    for number, problem in enumerate(problems):
        groups.add(number, problem, params, version=0)
    groups.run(StepLoop(engine), len(problems))
    return [group.episodes for group in groups.take(len(problems)).values()]


def tool_call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@contextmanager
def episodes_of(model, *overrides):
    settings = [f"model.path={model}", "device=cpu", *overrides]
    config, task = prepare(load_config("train", TrainConfig, settings))
    with start_dialogue(config, task.episode_code, task.tools, task.chat) as dialogue:
        yield config, task, dialogue
