"""Finds and loads what the `episodes` settings name."""

from contextlib import closing

from rollout.chat.replies import Schemas
from rollout.config import TrainConfig
from rollout.episodes.processes import CallFailed, Host, HostSettings
from rollout.errors import RolloutError
from rollout.redaction.secret_values import registered_keys
from rollout.user_code import UserCode, find_code

BUILT_IN_TOOLS = {"calculator": "rollout.episodes.calculator:calculator"}
BUILT_IN_ENVIRONMENTS = {"openenv": "rollout.episodes.openenv_client:OpenEnv"}


def find_episode_code(config: TrainConfig) -> list[UserCode]:
    if environment := config.episodes.environment:
        forms = f"episodes.environment must be {', '.join(BUILT_IN_ENVIRONMENTS)} or FILE.py:CLASS"
        return [find_code("environment", BUILT_IN_ENVIRONMENTS.get(environment, environment), forms)]
    forms = (
        f"Each of episodes.tools must be {', '.join(BUILT_IN_TOOLS)} or FILE.py:FUNCTION, or FILE.py:CLASS"
    )
    codes = [find_code("tool", BUILT_IN_TOOLS.get(tool, tool), forms) for tool in config.episodes.tools]
    if len({code.name for code in codes}) < len(codes):
        raise RolloutError(f"Two of episodes.tools have the same name: {config.episodes.tools}. Rename one.")
    return codes


def start_host(config: TrainConfig, codes: list[UserCode]) -> Host:
    episodes = config.episodes
    settings = HostSettings(
        codes,
        is_environment=bool(episodes.environment),
        options=episodes.options,
        most_characters=episodes.max_observation_characters,
        timeout_s=episodes.timeout_s,
        keys=registered_keys(),
    )
    return Host(settings, config.recovery.start_timeout_s)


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
