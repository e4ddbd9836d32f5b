"""Environments and classes of tools, as users would write them. The tests name them by file."""

import asyncio
import os
import random
import re
import signal
import time
from collections import Counter
from pathlib import Path


class Recorded:
    """Does what a reply or the row's `fault` says, and writes each event in a file of its own."""

    def __init__(self, row, folder):
        self._log = Path(folder) / f"{os.getpid()}.log"
        self._fault = row.get("fault")
        self.ticks = 0

    def _note(self, event):
        assert (asyncio.get_running_loop(), asyncio.current_task()) == self._home
        with self._log.open("a") as file:
            print(event, file=file)

    async def _tick(self):
        while True:
            await asyncio.sleep(0.01)
            self.ticks += 1
            self._log.with_suffix(".ticks").write_text("")

    async def reset(self):
        self._home = asyncio.get_running_loop(), asyncio.current_task()
        self._ticker = asyncio.create_task(self._tick())
        self._note("reset")
        if self._fault == "reset":
            raise ValueError("no level")

    async def step(self, text):
        self._note("step")
        if text == "raise":
            raise ValueError("no move")
        if text == "wait":
            await asyncio.sleep(99)
        if text == "block":
            time.sleep(99)
        if text == "nap":
            signal.alarm(0)
            time.sleep(99)
        if text == "crash":
            os._exit(1)
        return "x" * 99 if text == "long" else "on", float("nan") if text == "nan" else 1.0, text == "done"

    async def close(self):
        await asyncio.sleep(0.01)
        self._note("close")
        if self._fault == "close":
            raise OSError("stuck")


class Dice:
    """Every episode has another first observation."""

    def __init__(self, row, prefix=""):
        self.text = prefix + "o" * random.randint(1, 9) + str(os.getpid())

    def reset(self):
        return self.text

    def step(self, text):
        return "on", len(text), True


class Crowded:
    def __init__(self, row, folder):
        self._mark = Path(folder) / f"{os.getpid()}.open"

    def reset(self):
        self._mark.touch()
        return "go"

    def step(self, text):
        return "on", len(list(self._mark.parent.glob("*.open"))), False

    def close(self):
        self._mark.unlink()


def crowd(folder: str) -> int:
    """Counts the calls that are under way.

    Args:
        folder: Where each leaves a mark.
    """
    (mark := Path(folder) / f"{os.getpid()}.open").touch()
    time.sleep(0.25)
    count = len(list(mark.parent.glob("*.open")))
    mark.unlink()
    return count


class Tally:
    """Written for TRL's environment_factory."""

    unit = "sheep"

    def __init__(self):
        self.seen = Counter()
        self.pattern = re.compile("a")
        self.nested = [{"own": self}]

    @property
    def is_right(self):
        return self.total == self.target

    def reset(self, target, **kwargs):
        self.total, self.target, self.columns = 0, target, sorted(kwargs)
        return f" Reach {target}."

    def step(self, amount: int) -> int:
        """Adds to the total.

        Args:
            amount: How much.
        """
        if amount == 99:
            time.sleep(99)
        self.total += amount
        self.seen[amount] += 1
        return self.total

    async def close(self, gate: str) -> str:
        """Shuts a gate.

        Args:
            gate: Which one.
        """
        return f"{gate} is shut at {self.total}"

    def get_reward(self):
        return float(self.is_right)


class Notebook:
    def write(self, line: str) -> str:
        """Keeps a line.

        Args:
            line: Its text.
        """
        if line == "crash":
            os._exit(1)
        self.line = line
        return "kept"


class Gated(Crowded):
    """Counts its steps. Those of the row with the seed `slow` wait until the folder has a file named go."""

    def __init__(self, row, folder, slow):
        super().__init__(row, folder)
        self._is_slow, self.steps = row["seed"] == slow, 0

    def step(self, text):
        while self._is_slow and not self._mark.with_name("go").exists():
            time.sleep(0.01)
        self.steps += 1
        return "on", self.steps, self.steps == 2
