"""Finds and loads what the `episodes` settings name."""

from contextlib import closing

from rollout.chat.replies import Schemas
from rollout.config import TrainConfig
from rollout.data.verifiers_tasks import taskset_of
from rollout.episodes.access import Access, is_withheld
from rollout.episodes.processes import CallFailed, Host, HostSettings
from rollout.episodes.python_tool import PythonTool
from rollout.errors import RolloutError
from rollout.redaction.secret_values import registered_keys
from rollout.user_code import UserCode, find_code

BUILT_IN_TOOLS = {"calculator": "rollout.episodes.calculator:calculator"}
BUILT_IN_ENVIRONMENTS = {"openenv": "rollout.episodes.openenv_client:OpenEnv"}
BUILT_IN_AGENTS = {"verifiers": "rollout.episodes.verifiers_agent:Verifiers"}


def find_episode_code(config: TrainConfig) -> list[UserCode]:
    if agent := config.episodes.agent:
        return [
            find_code("agent", BUILT_IN_AGENTS.get(agent, agent), "episodes.agent must be FILE.py:FUNCTION")
        ]
    if environment := config.episodes.environment:
        forms = f"episodes.environment must be {', '.join(BUILT_IN_ENVIRONMENTS)} or FILE.py:CLASS"
        return [find_code("environment", BUILT_IN_ENVIRONMENTS.get(environment, environment), forms)]
    codes = [_find_tool(tool, config) for tool in config.episodes.tools]
    if len({code.name for code in codes}) < len(codes):
        raise RolloutError(f"Two of episodes.tools have the same name: {config.episodes.tools}. Rename one.")
    return codes


def _find_tool(tool: str, config: TrainConfig) -> UserCode:
    if tool == "python":
        return PythonTool(limits=config.code.limits())
    forms = "Each of episodes.tools must be python, calculator or FILE.py:FUNCTION, or FILE.py:CLASS"
    return find_code("tool", BUILT_IN_TOOLS.get(tool, tool), forms)


def start_host(config: TrainConfig, codes: list[UserCode], access: Access | None = None) -> Host:
    """`access` is what an agent's file has while it is imported."""
    episodes, options = config.episodes, config.episodes.options
    if episodes.agent == "verifiers" and (source := config.data.verifiers_source):
        options = options | {"taskset": taskset_of(source)[0] | options.get("taskset", {})}
    keys = {text: name for text, name in registered_keys().items() if not (access and is_withheld(name))}
    settings = HostSettings(
        codes,
        is_environment=bool(episodes.environment),
        options=options,
        most_characters=episodes.max_observation_characters,
        timeout_s=episodes.timeout_s,
        keys=keys,
        is_agent=bool(episodes.agent),
    )
    return Host(settings, config.recovery.start_timeout_s, access.environment() if access else None)


def tool_schemas(config: TrainConfig, host: Host) -> Schemas:
    if not config.episodes.tools:
        return []
    with closing(host.fork()) as process:
        try:
            return process.ask(config.recovery.start_timeout_s, "schemas")
        except CallFailed as error:
            raise RolloutError(
                "Each tool needs type hints, and a docstring with its purpose and an Args section. "
                f"Describing them {error}."
            ) from None
