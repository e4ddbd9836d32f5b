"""The one event loop of an episode or a tool call."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

Outcome = tuple[Any, BaseException | None]


class EventLoop:
    """Clients bind to the loop that they first see, and anyio's also to the task, so there is one of each."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._jobs: asyncio.Queue[tuple[Awaitable[Any], asyncio.Future[Outcome]]] = asyncio.Queue()
        self._task = self._loop.create_task(self._work())

    def call(self, function: Callable[[], Any]) -> Any:
        """A plain function runs outside the loop, and so is free to run a loop of its own."""
        asyncio.set_event_loop(self._loop)
        if not inspect.isawaitable(result := function()):
            return result
        done: asyncio.Future[Outcome] = self._loop.create_future()
        self._jobs.put_nowait((result, done))
        try:
            result, error = self._loop.run_until_complete(done)
        finally:
            if not done.done():  # a signal has ended the wait
                self._task.cancel()
        if error is not None:
            raise error
        return result

    def run_until_readable(self, descriptor: int) -> None:
        """While the model writes, a client must still answer its server's pings."""
        readable = asyncio.Event()
        self._loop.add_reader(descriptor, readable.set)
        try:
            self._loop.run_until_complete(readable.wait())
        finally:
            self._loop.remove_reader(descriptor)

    async def _work(self) -> None:
        while True:
            with suppress(asyncio.CancelledError):
                awaitable, done = await self._jobs.get()
                try:
                    done.set_result((await awaitable, None))
                except BaseException as error:
                    done.set_result((None, error))
            self._task.uncancel()
