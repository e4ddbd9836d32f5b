"""An agent that plays one task of a verifiers environment, with that one's own harness and rewards."""

import os
from typing import Any

import verifiers.v1 as vf

from rollout.episodes.processes import CallFailed
from rollout.errors import RolloutError


class Verifiers:
    def __init__(self, **options: Any) -> None:
        """`options` are the environment's config."""
        config = vf.resolve_env_config(options)
        roles = [role for _, role in config if isinstance(role, vf.AgentConfig)]
        if len(roles) != 1:
            raise RolloutError(f"{config.env_id} has {len(roles)} agents, and only one can be trained.")
        if "runtime" not in roles[0].model_fields_set:  # the library's default rents its maker's machines
            roles[0].runtime = vf.DockerConfig()
        self._environment = vf.load_environment(config)

    async def __call__(self, row: dict[str, Any]) -> float:
        environment, taskset = self._environment, self._environment.config.taskset
        if row.get("taskset") != taskset.id:
            raise CallFailed(f"got a row that is no task of {taskset.id}. A run takes one taskset")
        kind = environment.taskset.task_type()
        [slot] = environment.slots(kind(kind.data_type().model_validate(row["task"]), taskset.task))
        client = vf.EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
        async with environment.serving():
            episode = await environment.run_slot(slot, vf.ModelContext("policy", client))
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise CallFailed(
                "failed with " + "; ".join(f"{each.type}: {each.message[:300]}" for each in errors)
            )
        if len(episode.traces) != 1:
            raise CallFailed(f"ran its agent {len(episode.traces)} times, and an episode has one reward")
        return episode.traces[0].reward
