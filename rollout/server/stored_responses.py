"""The chats that `previous_response_id` can go on from."""

import json

from rollout.server.chat_calls import Json
from rollout.server.errors import ApiError
from rollout.server.limits import MAX_STORED_BYTES, require_few_values


class StoredResponses:
    """Each holds its whole chat, so dropping the oldest breaks no later one."""

    def __init__(self) -> None:
        self._chats: dict[str, bytes] = {}
        self._bytes = 0

    def add(self, response_id: str, messages: list[Json]) -> None:
        self._chats[response_id] = chat = json.dumps(messages).encode()
        self._bytes += len(chat)
        while self._bytes > MAX_STORED_BYTES:
            self._bytes -= len(self._chats.pop(next(iter(self._chats))))

    def messages(self, response_id: str) -> list[Json]:
        if (chat := self._chats.get(response_id)) is None:
            raise ApiError(
                400,
                "previous_response_id: This key has no such response. It was not stored, or newer ones "
                "have taken its place. Send the whole chat as input.",
                "previous_response_not_found",
                "previous_response_id",
            )
        require_few_values([chat])
        return json.loads(chat)
