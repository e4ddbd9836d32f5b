"""Checks a user's reward before any model loads, and settles how it is called."""

import logging
from collections.abc import Callable

from rollout.config import TrainConfig
from rollout.data.examples import Example
from rollout.episodes.episode import Verdict
from rollout.errors import RolloutError, list_some
from rollout.rewards.scored_task import ScoredTask
from rollout.rewards.signatures import ANSWER_NAMES, Signature, WrongShape

logger = logging.getLogger(__name__)


def require_arguments(setting: str, signature: Signature, task: ScoredTask) -> None:
    offered = {*task.columns, *signature.standard_names}
    if signature.style == "group" and any(problem.example.answer for problem in task.train or task.val):
        offered.update(ANSWER_NAMES)
    if signature.style == "group" and task.episode_code:
        offered.add("environments")
    reward = f"The reward {setting} ({signature.place})"
    for name in signature.options:
        if name in offered:
            raise RolloutError(f"{reward} gets {name} from the data or the sample. Rename that option.")
    offered.update(signature.options)
    if missing := [name for name in signature.parameters.required if name not in offered]:
        raise RolloutError(
            f"{reward} needs {list_some(missing)}, which the data lacks. Its columns are {task.columns}. "
            f"A constant goes in reward_options.{missing[0]}."
        )


def try_reward(
    setting: str, signature: Signature, example: Example, config: TrainConfig, call: Callable[[bool], Verdict]
) -> bool:
    """Returns whether it wants completions as messages. `call(as_messages)` scores the example's answer."""
    forms, failed = _likely_forms(signature, example, config.scoring.completions), []
    for as_messages in forms:
        if not (verdict := call(as_messages)).failure:
            return as_messages
        failed.append(verdict)
    trial = f"Given the answer of {example.origin} as a reply, the reward {setting}"
    if config.episodes.environment or config.episodes.tools or config.episodes.agent:
        return forms[0]  # a made-up reply has no episode behind it, so its failure says nothing
    for verdict in failed:
        if isinstance(verdict, WrongShape):
            raise RolloutError(f"{trial} {verdict.failure}.")
    # It may still be right on the replies that the model writes.
    logger.warning("%s %s. See scoring.on_failure for what follows such failures.", trial, failed[0].failure)
    return forms[0]


def describe_call(setting: str, signature: Signature, as_messages: bool) -> str:
    unit = "each sample" if signature.style == "sample" else "each prompt's samples"
    form = "chat messages" if as_messages else "text"
    options = f", and the options {', '.join(signature.taken_options)}" if signature.taken_options else ""
    return f"The reward {setting} gets {unit} as {form}{options}"


def _likely_forms(signature: Signature, example: Example, completions: str) -> list[bool]:
    """TRL and ms-swift share a signature, but only TRL wraps the replies to a chat in messages."""
    if signature.style != "group":
        return [False]
    if completions != "auto":
        return [completions == "messages"]
    names, row = signature.parameters.names, example.row
    is_trl = "prompts" in names or not ("messages" in names or {"messages", "reward_model"} & row.keys())
    is_text = isinstance(example.prompt, str) or example.is_illustrated_text
    likely = is_trl and not is_text and not signature.is_class
    return [likely, not likely]
