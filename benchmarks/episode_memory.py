"""The memory of `episodes.max_open` open episodes, each after its reset and one step. No weights are loaded.

python benchmarks/episode_memory.py episodes.environment=game.py:Game reward=environment data.train=rows.jsonl
"""

import sys

import psutil

from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare
from rollout.episodes.dialogue import start_dialogue
from rollout.errors import format_bytes


def memory_of_children() -> int:
    """PSS counts a shared page once in the sum. Page tables are the kernel's, and come on top."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with open(f"/proc/{process.pid}/status") as status:
            page_tables = sum(int(line.split()[1]) * 1024 for line in status if line.startswith("VmPTE"))
        total += process.memory_full_info().pss + page_tables
    return total


def main() -> None:
    config, task = prepare(load_config("train", TrainConfig, sys.argv[1:]))
    example, episodes = task.train[0].example, range(config.episodes.max_open)
    with start_dialogue(config, task.episode_code, task.tools, task.chat) as dialogue:
        if not (dialogue and dialogue.has_instances):
            sys.exit("Name a class in episodes.environment or episodes.tools.")
        idle = memory_of_children()
        responses = [dialogue.begin(episode, example).result() for episode in episodes]
        responses += [dialogue.respond(episode, example, [0], 1, "0").result() for episode in episodes]
        if failures := [response.failure for response in responses if response.failure]:
            sys.exit(failures[0])
        total = memory_of_children()
    each = (total - idle) / len(episodes)
    print(f"{len(episodes)} open episodes: {format_bytes(total)} in all, and {format_bytes(each)} for each")


if __name__ == "__main__":
    main()
