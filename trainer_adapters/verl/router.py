"""Sends all the samples of a prompt to one replica, so that they share its prefill and its KV."""

from typing import Any

from verl.workers.rollout.router import GlobalRequestLoadBalancer

from trainer_adapters.shared.support import require_names

require_names("verl", GlobalRequestLoadBalancer, ["require_acquire_fields", "get_total_inflight"])


class GroupRouter(GlobalRequestLoadBalancer):
    """veRL's router keeps a request id on one replica. This gives it one id for a whole group."""

    def __init__(self, servers: dict[str, Any], _config: object = None) -> None:
        super().__init__(servers)
        self._group_of: dict[str, str] = {}
        self._round = 0

    def require_acquire_fields(self) -> list[str]:
        return ["prompt_ids"]

    def acquire_server(self, request_id: str, prompt_ids: list[int]) -> tuple[str, Any]:
        if self.get_total_inflight() == 0:  # a prompt that comes again in a later step is placed afresh
            self._round += 1
            self._group_of.clear()
        # An episode's later turns have a longer prompt, and stay with its first.
        group = self._group_of.setdefault(request_id, f"{self._round} {hash(tuple(prompt_ids))}")
        return super().acquire_server(group)
