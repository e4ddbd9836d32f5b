"""The built-in trainer, on a disk where the second save never ends if $MISHAP says so."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import torch.distributed as dist

from rollout.training import file_writer
from rollout.training.trainer import NativeTrainer
from tests.reliability.mishaps import driver

saves, commits = count(1), count(1)


def writer_threads(*arguments):
    is_stuck = next(saves) == 2 and dist.get_rank() == 1
    return ThreadPoolExecutor(*arguments, initializer=threading.Event().wait if is_stuck else None)


def commit(trainer, commit=NativeTrainer.commit):
    commit(trainer)
    if next(commits) == 8 and dist.get_rank() == 0:  # two steps after that save began
        driver().kill()


if os.environ.get("MISHAP") == "SIGKILL in a background save":
    file_writer.ThreadPoolExecutor = writer_threads
    NativeTrainer.commit = commit
