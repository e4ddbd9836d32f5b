"""What a result was made from: its settings, and by content its models, rows and code.

A run, its checkpoints, its best model, an evaluation and a file of samples all store this record, and
`Record.changes_since` is the one comparison of it.
"""

import hashlib
import json
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from rollout.config import GenerationConfig, TrainConfig
from rollout.controller.changes import ALGORITHM_CODE, DATA, REWARD_CODE, VAL_ROWS, Change, changes_between
from rollout.controller.code_digests import built_in_digest, code_digest
from rollout.controller.pinned_models import COMMITS, MADE_FROM, model_sections
from rollout.controller.task import Task
from rollout.errors import prefixed_errors
from rollout.redaction.secret_values import hidden_options, hide, is_expression, value_at
from rollout.rewards.sources import VERL_DEFAULT_NAME
from rollout.weights.digests import adapter_digest, description_digest, weights_digest
from rollout.weights.files import find_adapter, find_model

MODELS, ENVIRONMENT = "models", "environment"
# Each guess at a value costs 64 MiB and a good part of a second. And the digest is so short that, among
# the guesses at even a short password, many wrong ones match.
SCRYPT = {"n": 2**16, "r": 8, "p": 1, "maxmem": 2**27, "dklen": 3}


class Record:
    def __init__(self, settings: Mapping[str, Any], made_from: Mapping[str, Any]) -> None:
        self._options = hidden_options(settings)
        environment = {
            name: _slow_digest(option.without_keys, secrets.token_hex(8))
            for name, option in self._options.items()
            if not option.is_key  # of a key, not even a digest is stored
        }
        self.made_from = {**made_from, ENVIRONMENT: environment}
        self.content: dict[str, Any] = json.loads(json.dumps(hide(settings, self._options)))
        """What is stored. It holds no value that came from the environment."""
        self.content[MADE_FROM] = self.made_from

    @classmethod
    def of_job(cls, config: TrainConfig, task: Task, commits: Mapping[str, str] | None = None) -> "Record":
        """`commits` is `PinnedModels.names`."""
        reward_code = {
            source.setting: code_digest(source.code) if source.code else built_in_digest(source.setting)
            for source in task.rewards
        }
        held_out = [replace(task, train=[]).fingerprint(), *(problem.dataset for problem in task.val)]
        made_from = models_of(config, commits or {}) | {
            VAL_ROWS: hashlib.sha256(json.dumps(held_out).encode()).hexdigest(),
            REWARD_CODE: reward_code | {code.setting: code_digest(code) for code in task.episode_code},
            ALGORITHM_CODE: {
                code.setting: code_digest(code) for code in (task.loss_code, task.advantage_code) if code
            },
        }
        return cls(asdict(config) | {DATA: task.fingerprint()}, made_from)

    def hide(self, stored: Any, name: str = "") -> Any:
        """Takes out of what was stored any value that now comes from the environment."""
        return hide(stored, self._options, name)

    def changes_since(self, stored: Mapping[str, Any], after_step: int = 0) -> list[Change]:
        """`stored` is in the present format. What only one of the two records has is no change."""
        if not stored:
            return []
        before = stored[MADE_FROM]
        settings = {key: value for key, value in self.content.items() if key != MADE_FROM}
        changes = list(changes_between(self.hide(stored), settings, after_step))
        contents = [*self._other_contents(before), *self._other_environment(stored)]
        return [change for change in changes if not self._has_only_moved(change, before)] + [
            Change(after_step, *difference) for difference in contents
        ]

    def _other_contents(self, before: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        earlier, present = _digests(before), _digests(self.made_from)
        for name in sorted(earlier.keys() & present.keys()):
            if earlier[name] != present[name]:
                yield name, earlier[name], present[name]

    def _other_environment(self, stored: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        for name, option in self._options.items():
            if option.is_key:
                continue
            if digest := stored[MADE_FROM].get(ENVIRONMENT, {}).get(name):
                is_same = digest == _slow_digest(option.without_keys, digest.partition(":")[0])
            else:
                before = value_at(stored, name)
                is_same = before in (None, option.value) or is_expression(before)
            if not is_same:
                yield name, option.expression, option.expression

    def _has_only_moved(self, change: Change, before: Mapping[str, Any]) -> bool:
        """Whether a setting names the same model or code under another path."""
        section, _, key = change.setting.partition(".")
        if key == "path":
            weights = before.get(MODELS, {}).get(f"{section}.weights")
            return weights is not None and weights == self.made_from[MODELS].get(f"{section}.weights")
        return _by_content(change.before, before) == _by_content(change.now, self.made_from)


def models_of(config: GenerationConfig, commits: Mapping[str, str]) -> dict[str, Any]:
    digests: dict[str, str] = {}
    for name, section in model_sections(config).items():
        with prefixed_errors(f"{name}.path={section.path} cannot be used. "):
            digests |= model_digests(name, section.path, getattr(section, "load_format", None))
    if config.lora.path is not None:
        adapter = find_adapter(config.lora.path)
        digests |= {"lora.weights": adapter_digest(adapter), "lora.description": description_digest(adapter)}
    return {MODELS: digests, COMMITS: dict(commits)}


def model_digests(section: str, path: str, load_format: str | None) -> dict[str, str]:
    is_random = load_format == "dummy"
    folder = find_model(path, weights=not is_random)
    description = description_digest(folder)
    return {
        f"{section}.weights": description if is_random else weights_digest(folder),
        f"{section}.description": description,
    }


def _digests(made_from: Mapping[str, Any]) -> dict[str, str]:
    """Under the names that their changes have."""
    digests = dict(made_from.get(MODELS, {}))
    for kind in (REWARD_CODE, ALGORITHM_CODE):
        digests |= {f"{kind}.{setting}": digest for setting, digest in made_from.get(kind, {}).items()}
    return digests | ({VAL_ROWS: made_from[VAL_ROWS]} if VAL_ROWS in made_from else {})


def _by_content(value: Any, made_from: Mapping[str, Any]) -> Any:
    """With the file's digest in place of its path, wherever the value is FILE.py:NAME."""
    if isinstance(value, list):
        return [_by_content(item, made_from) for item in value]
    if isinstance(value, dict):
        return {key: _by_content(item, made_from) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    setting = f"{value}:{VERL_DEFAULT_NAME}" if value.endswith(".py") else value
    digest = (made_from.get(REWARD_CODE, {}) | made_from.get(ALGORITHM_CODE, {})).get(setting)
    return (digest, setting.rpartition(":")[2]) if digest and ".py:" in setting else value


def _slow_digest(value: Any, salt: str) -> str:
    text = json.dumps(value)
    return f"{salt}:{hashlib.scrypt(text.encode(), salt=salt.encode(), **SCRYPT).hex()}"
