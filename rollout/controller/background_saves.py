"""Saves that are finished on a thread of the driver, in the order that they began, while training goes on."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from rollout.errors import RolloutError
from rollout.policy.learner import Learner


class BackgroundSaves:
    def __init__(self, policy: Learner) -> None:
        self._policy = policy
        self._thread = ThreadPoolExecutor(1, "save")
        self._saves: deque[Future[None]] = deque()
        self._version = policy.version
        """The one that those under way hold."""
        self._is_giving_up = threading.Event()

    @property
    def are_under_way(self) -> bool:
        return not all(save.done() for save in self._saves)

    def begin(
        self,
        writing: AbstractContextManager[Path],
        weights_only: bool = False,
        also: Callable[[Path], None] = lambda folder: None,
    ) -> None:
        """`writing` gives a folder, and at its end makes that appear. `also` adds files to it at once."""
        policy = self._policy
        if policy.version != self._version:  # so the trainers never hold more than one step's state for them
            self.wait()
        self._version = policy.version
        with ExitStack() as rest_of_the_save:
            folder = rest_of_the_save.enter_context(writing)
            also(folder)
            if not policy.saves_in_background:
                return policy.save(folder, weights_only=weights_only)
            rest_of_the_save.enter_context(policy.saving_in_background(folder, weights_only, self._go_on))
            self._saves.append(self._thread.submit(rest_of_the_save.pop_all().close))

    def check(self) -> None:
        """Raises the error of one that has failed."""
        while self._saves and self._saves[0].done():
            self._saves.popleft().result()

    def wait(self) -> None:
        while self._saves:
            self._saves[0].exception()  # it stays listed meanwhile, in case this wait is interrupted
            self.check()

    def collect_errors(self) -> list[BaseException]:
        """Waits for all, even after one that fails."""
        errors = [error for save in self._saves if (error := save.exception())]
        self._saves.clear()
        return errors

    def give_up(self) -> list[BaseException]:
        """Those that the trainers have not finished are removed."""
        self._is_giving_up.set()
        errors = self.collect_errors()
        self._is_giving_up.clear()
        return errors

    def _go_on(self) -> None:
        if self._is_giving_up.is_set():
            raise RolloutError("the job ended while it was being written")
