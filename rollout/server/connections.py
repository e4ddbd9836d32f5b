"""Bounds how many connections are open, and how long one may wait for its client."""

import asyncio
import json
import resource
from dataclasses import dataclass, field
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from rollout.server.errors import RETRY_AFTER_SECONDS, ApiError

SPARE_FILES = 1024  # for checkpoints, Ray and the like


@dataclass
class Connections:
    """What one server's connections share."""

    most: int
    timeout_seconds: float
    open: set["Connection"] = field(default_factory=set)
    idle: dict["Connection", asyncio.TimerHandle] = field(default_factory=dict)
    """Those with no request under way, oldest first, each with the timer that drops it."""


def room_for_connections() -> int:
    """Raises the limit on open files as far as it goes."""
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    return max(files // 2, files - SPARE_FILES)


class Connection(H11Protocol):
    """uvicorn's own times only a silence after an answer, and any byte stops that timer."""

    def __init__(self, connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connections = connections
        self._requests = 0
        self._unread: asyncio.TimerHandle | None = None
        self._routes, self.app = self.app, self._serve

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        connections = self._connections
        if len(connections.open) >= connections.most:
            if not connections.idle:
                return self._refuse()
            next(iter(connections.idle)).drop()  # so that silent clients lock nobody out
        connections.open.add(self)
        self._begin_idling()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        # A second late, so that a generation can first notice, and log it.
        self._unread = self.loop.call_later(self._connections.timeout_seconds + 1, self.drop)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread:
            self._unread.cancel()

    def drop(self) -> None:
        self._forget()
        self.transport.abort()  # a close would wait for the client to read what is left

    async def _serve(self, *arguments: Any) -> None:
        self._end_idling()
        self._requests += 1  # a pipelined one begins before the last has returned
        try:
            await self._routes(*arguments)
        finally:
            self._requests -= 1
            if self._requests == 0 and self in self._connections.open:
                self._begin_idling()

    def _begin_idling(self) -> None:
        self._connections.idle[self] = self.loop.call_later(self._connections.timeout_seconds, self.drop)

    def _end_idling(self) -> None:
        if timer := self._connections.idle.pop(self, None):
            timer.cancel()

    def _forget(self) -> None:
        self._end_idling()
        self._connections.open.discard(self)

    def _refuse(self) -> None:
        message = f"All {self._connections.most} connections are busy (see max_connections). Try again."
        body = json.dumps(ApiError(503, message, "too_many_connections").body)
        self.transport.write(
            "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nConnection: close\r\n"
            f"Retry-After: {RETRY_AFTER_SECONDS}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        self.transport.close()
