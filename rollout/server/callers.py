"""What the server keeps for one API key, and where a recorder can follow that key's calls."""

from functools import cached_property

from rollout.chat.templates import ChatFormat
from rollout.server.chat_calls import ChatCall, ChatReply
from rollout.server.errors import ApiError
from rollout.server.stored_responses import StoredResponses
from rollout.types import Group


class Caller:
    """All but `prompt_ids` run on the event loop."""

    @cached_property
    def responses(self) -> StoredResponses:
        return StoredResponses()

    def adapt(self, call: ChatCall) -> ChatCall:
        """The call to run in its place, which the other methods get. Nothing of it has been checked yet."""
        return call

    def prompt_ids(self, call: ChatCall, chat: ChatFormat) -> list[int]:
        """Runs on the tokenizing thread. `chat` has the call's template options."""
        return call.prompt_ids(chat)

    def answered(self, call: ChatCall, group: Group, replies: list[ChatReply]) -> None:
        """The whole answer has gone to the client, whose next request has not been read yet."""

    def abandoned(self, call: ChatCall) -> None:
        """The client hung up or stopped reading before the answer's end."""

    def failed(self, error: ApiError) -> None:
        """A request got this error."""
