"""`episodes.environment=openenv`: each episode is a session with an OpenEnv server."""

import json
from collections.abc import Sequence
from typing import Any

from rollout.chat.replies import graded_part
from rollout.errors import RolloutError

try:  # here, so that the episodes' processes share one copy
    from openenv.core.generic_client import GenericEnvClient
except ImportError as error:
    raise RolloutError(f"This needs the openenv package ({error}). Install rollout[openenv].") from None

REFUSED_ACTION = "(code: VALIDATION_ERROR)"  # the client reports it only in a RuntimeError's text


class OpenEnv:
    def __init__(
        self,
        row: dict[str, Any],
        base_url: str,
        action_key: str | None = None,
        observation_key: str | None = None,
        reset_columns: Sequence[str] | None = None,
        **client_options: Any,
    ) -> None:
        self._client = GenericEnvClient(base_url=base_url, **client_options)
        self._action_key = action_key
        self._observation_key = observation_key
        if reset_columns is None:
            reset_columns = ["seed"] if "seed" in row else []
        self._reset_arguments = {name: row[name] for name in reset_columns}
        self.observation: dict[str, Any] = {}
        """The server's latest, in full, for rewards."""

    async def reset(self) -> Any:
        await self._client.connect()
        return self._shown(await self._client.reset(**self._reset_arguments))

    async def step(self, text: str) -> tuple[Any, float, bool]:
        reply = graded_part(text).content.strip()
        action = {self._action_key: reply} if self._action_key else _json_object(reply)
        if action is None:
            return "Error: reply with one JSON object.", 0.0, False
        try:
            result = await self._client.step(action)
        except RuntimeError as error:
            # Only an action that the model wrote in full is the model's mistake.
            if self._action_key or REFUSED_ACTION not in str(error):
                raise
            return "Error: that is not a valid action.", 0.0, False
        return self._shown(result), 0.0 if result.reward is None else result.reward, result.done

    async def close(self) -> None:
        await self._client.close()

    def _shown(self, result: Any) -> Any:
        self.observation = result.observation
        if self._observation_key is None:
            return {key: value for key, value in self.observation.items() if key != "metadata"}
        if self._observation_key not in self.observation:
            raise KeyError(f"observation_key must be one of {', '.join(self.observation)}")
        return self.observation[self._observation_key]


def _json_object(reply: str) -> dict[str, Any] | None:
    """Words or a code fence may stand around it."""
    try:
        return json.loads(reply[reply.index("{") : reply.rindex("}") + 1])
    except (ValueError, RecursionError):
        return None
