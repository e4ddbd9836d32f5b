"""The tasks of a verifiers environment as rows."""

from typing import Any

from rollout.data.examples import Example
from rollout.data.reasoning_gym_tasks import read_option
from rollout.errors import RolloutError, require_integer
from rollout.types import VERIFIERS
from rollout.user_code import describe

FORM = f"{VERIFIERS}TASKSET:OPTION=VALUE:OPTION=VALUE"


def taskset_of(source: str) -> tuple[dict[str, Any], int | None]:
    """Its config, and how many of its tasks to take."""
    name, *settings = source.removeprefix(VERIFIERS).split(":")
    options = dict(read_option(setting, source, FORM) for setting in settings)
    if (limit := options.pop("limit", None)) is not None:
        require_integer(f"The limit of {source}", limit, 1)
    return {**options, "id": name}, limit


def examples(source: str) -> list[Example]:
    try:
        import verifiers.v1 as vf
    except ImportError as error:
        raise RolloutError(
            f"{source} needs the verifiers package ({error}). Install rollout[verifiers]."
        ) from None
    config, limit = taskset_of(source)
    try:
        taskset = vf.load_taskset(vf.taskset_config_type(config["id"]).model_validate(config))
        taskset = taskset.take(limit) if limit else taskset
        tasks = [task.data for task in taskset] if taskset.bounded else []
    except Exception as error:  # each taskset fails in its own way
        raise RolloutError(f"{source} did not load: {describe(error)}.") from None
    if not tasks:
        raise RolloutError(f"{source} has no tasks, or no end. An endless one needs {source}:limit=N.")
    # Without its place, a task that is in two sets is seen to be the same.
    rows = [
        {"taskset": config["id"], "task": task.model_dump(mode="json", exclude={"idx"})} for task in tasks
    ]
    return [
        Example(task.prompt_text, None, f"{source}, task {task.idx}", row)
        for task, row in zip(tasks, rows, strict=True)
    ]
