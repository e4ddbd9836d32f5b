"""All that is known of earlier formats and releases. What they stored is upgraded here, as it is opened."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import try_to_load_from_cache

from rollout.config import DataConfig, GenerationConfig, TrainConfig
from rollout.config.learning import BUILT_IN_TRAINER, RELEASED_TRAINER
from rollout.controller.changes import ALGORITHM_CODE, DATA, REWARD_CODE, VAL_ROWS, Change
from rollout.controller.pinned_models import COMMITS, MADE_FROM, MODEL_SECTIONS, model_sections
from rollout.controller.record import MODELS, Record, model_digests
from rollout.controller.task import TaskReader, own_rewards, require_answer, without_overlong
from rollout.data import arithmetic, splits
from rollout.data.context import CONTEXT_KEYS
from rollout.data.examples import Example, RowReader
from rollout.data.held_out import Split, draw_rows, new_split, read_split, written_prompt
from rollout.data.prompts import Problem, PromptEncoder, PromptLimit
from rollout.data.sources import find_files
from rollout.errors import RolloutError, prefixed_errors
from rollout.models.registry import read_json
from rollout.types import Filters
from rollout.weights.file_names import ADAPTER_CONFIG
from rollout.weights.files import pin_model
from rollout.weights.hub import HubModel

logger = logging.getLogger(__name__)
Config = TypeVar("Config", bound=TrainConfig)
BEGAN = "began"
"""Under this key, a run that began in an earlier format keeps how its rows were read then."""
EARLIER_FORMATS = (1, 2)
# The first release read only a row's prompt and answer, and did not write this key.
PLAIN_ROWS = "began_with_plain_rows"
EARLIER_LEARNING_RATE, EARLIER_TASK_RATE = 2e-5, 1e-5  # LoRA had no rate of its own, nor at first the task
TYPED_TEXT = ("sampling.stop", "data.system_prompt", "data.chat_template_options", "scoring.format_pattern")
NEW_READING = (
    "This release reads data and settings more fully than the one that stored the run. "
    "See the prompts with `rollout data FILE model.path=MODEL`."
)
# What a run did before each of these keys existed. They are no defaults, and must never change.
LATER_KEYS: dict[str, Any] = {
    "exact": False,
    "gpu_memory_gib": None,
    "epochs": None,
    "reward_options": {},
    "reward_by_source": {},
    "data": {"shuffle": True, "drop_solved": False},
    "model": {"image_options": {}},
    "engine": {"speculation": "auto", "implementation": "auto", "images": False},
    "episodes": {"options": {}, "max_open": 512, "agent": None, "max_calls": 256},
    "algorithm": {
        "loss": "clipped",
        "options": {},
        "entropy_coef": 0.0,
        "keep_reference": False,
        "teacher_coef": 0.0,
        "importance": "token_truncate",
        "importance_floor": 0.0,
        "dynamic_sampling_reward": None,
        "overlong_buffer": 0,
        "overlong_penalty": 1.0,
        "mask_truncated": False,
        "dual_clip": None,
        "kl_in": "loss",
        "kl_estimator": "k3",
        "critic_warmup_steps": 0,
    },
    "trainer": {
        "memory_gib": None,
        "warmup_steps": 0,
        "lr_schedule": "constant",
        "min_lr_ratio": 0.0,
        "betas": [0.9, 0.999],
        "eps": 1e-8,
        "routing_replay": False,
        "freeze_vision_tower": True,
    },
    "validation": {
        "at_start": True,
        "n": 1,
        "temperature": None,
        "top_p": None,
        "max_tokens": None,
        "pass_rewards": [],
        "pass_threshold": 1.0,
    },
    "checkpoint": {"weights_every": 0, "best": None, "best_is": "highest"},
    "recovery": {"stop_grace_s": 10},
    # Without a path, the other keys of these sections did nothing.
    "teacher": {"path": None},
    "reference": {"path": None},
    "critic": {"path": None},
    "classifier": {"path": None},
    "judge": {"path": None},
}


def upgrade(
    stored: Mapping[str, Any], config: GenerationConfig | None, commits: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """The record of a run, an evaluation or a file of samples.

    Of its models, those that `config` has are identified. `commits` are the ones that the job already holds.
    """
    sections = model_sections(config) if config else {}
    return _upgrade(stored, {name: section.path for name, section in sections.items()}, commits or {})


def upgrade_run(record: Mapping[str, Any], file: Path) -> dict[str, Any]:
    """Adds what only a run's record needs. `file` is where it was stored."""
    run = dict(record)
    for name, value in LATER_KEYS.items():
        run[name] = value | run.get(name, {}) if isinstance(value, dict) else run.get(name, value)
    # Before this key, no loss was corrected. That makes no difference to a run without filters.
    filters = tuple(run["sampling"][name] for name in Filters._fields)
    run["algorithm"].setdefault("correct_filters", filters in (Filters(), Filters(top_k=-1)))
    # A run that did not record it wrote the file just after it had rendered its prompts.
    run.setdefault("started", datetime.fromtimestamp(file.stat().st_mtime).isoformat())
    if run["format_version"] in EARLIER_FORMATS:
        run[BEGAN] = {"in_format": run["format_version"], "with_plain_rows": run.get(PLAIN_ROWS, True)}
        if run["lora"]["rank"] and not run["lora"]["targets"]:
            run["lora"] = run["lora"] | {"targets": _adapted_kinds(file.parent)}
    return run


def upgrade_best(best: Mapping[str, Any], run: Mapping[str, Any], present: Record) -> dict[str, Any]:
    """Format 2 kept some settings under `basis`. The rest is known only from the run's own record."""
    paths = {name: path for name in MODEL_SECTIONS if (path := present.content.get(name, {}).get("path"))}
    if "basis" not in best:
        return {**best, "record": _upgrade(best["record"], paths, {})}
    settings = dict(best["basis"])
    metric, direction = settings.pop("best")
    settings["checkpoint"] = {"best": metric, "best_is": direction}
    for section in ("classifier", "judge"):
        settings[section] = {"path": settings[section]}
    record = _upgrade(settings | {"code_files": run.get(MADE_FROM, {}).get(REWARD_CODE, {})}, paths, {})
    if record[DATA] != present.content[DATA]:  # one fingerprint covered the training and the held-out rows
        record[MADE_FROM][VAL_ROWS] = "unknown"
    if not any(change.alters_validation for change in present.changes_since(record)):
        record = present.content  # which also has the parts that the basis lacked
    return {key: best[key] for key in ("step", "metric", "value")} | {"record": record}


def upgrade_config(config: Config, run: Mapping[str, Any]) -> Config:
    """A run keeps the defaults that it began with: LoRA's targets, its rate, and its uncorrected loss."""
    if not run.get(BEGAN):
        return config
    if config.lora.rank and not config.lora.targets:
        config = replace(config, lora=replace(config.lora, targets=run["lora"]["targets"]))
    if config.sampling.params().filters and not run["algorithm"]["correct_filters"]:
        config = replace(config, algorithm=replace(config.algorithm, correct_filters=False))
    trainer, rate = config.trainer, run["trainer"]["learning_rate"]
    if trainer.learning_rate is None and rate == EARLIER_LEARNING_RATE:
        trainer = replace(trainer, learning_rate=rate)
    elif trainer.learning_rate is None and rate == EARLIER_TASK_RATE and config.data.train == arithmetic.NAME:
        trainer = replace(trainer, learning_rate=rate, lr_schedule=trainer.lr_schedule or "linear")
    return replace(config, trainer=trainer)


def _adapted_kinds(run: Path) -> list[str]:
    """By default, a mixture's experts and MLPs once got no adapter. Empty if the run has no checkpoint."""
    for file in run.glob(f"checkpoints/step-*/adapter/{ADAPTER_CONFIG}"):
        return sorted({name.rpartition(".")[2] for name in read_json(file).get("target_modules", ())})
    return []


def _upgrade(
    stored: Mapping[str, Any], paths: Mapping[str, str], commits: Mapping[str, str]
) -> dict[str, Any]:
    """`paths` are the job's models, by their sections."""
    if not stored:
        return {}
    record = dict(stored)
    if record.get("trainer", {}).get("class_path") == RELEASED_TRAINER:
        record["trainer"] = record["trainer"] | {"class_path": BUILT_IN_TRAINER}
    record["lora"] = {"path": None} | record.get("lora", {})
    if MADE_FROM not in record:
        code = record.pop("code_files", {})
        record[MADE_FROM] = {MODELS: {}, COMMITS: {}, REWARD_CODE: code, ALGORITHM_CODE: code}
        for name in paths:
            section = record.get(name) or {}
            # What lies at the stored path now is all that can be known of that model.
            if os.path.isabs(section.get("path") or ""):
                with suppress(RolloutError):
                    record[MADE_FROM][MODELS] |= model_digests(
                        name, section["path"], section.get("load_format")
                    )
    for name, path in paths.items():
        model = HubModel.named((record.get(name) or {}).get("path"))
        if model is None or model.revision:
            continue
        # A hub model was stored without its commit. The user may name one, or else it is guessed.
        if path == model.repo:
            known = {**record[MADE_FROM][COMMITS], **commits}
            with prefixed_errors(f"{name}.path={path} cannot be used. "):
                path = record[MADE_FROM][COMMITS][model.repo] = known.get(path) or _last_fetched(path)
        if path.startswith(f"{model.repo}@"):
            record[name] = record[name] | {"path": path}
    return record


def _last_fetched(repo: str) -> str:
    """The cache's commit is likelier to be the job's than the hub's."""
    cached = try_to_load_from_cache(repo, "config.json")
    pinned = str(HubModel(repo, Path(cached).parent.name)) if isinstance(cached, str) else pin_model(repo)
    logger.warning("An earlier release did not record the commit of %s. This job takes %s.", repo, pinned)
    return pinned


def new_readings(changes: list[Change], run: Mapping[str, Any], file: Path) -> list[Change]:
    """Those of a first-release run's changes that the same command and files give, as they now read."""
    if run.get("format_version") not in EARLIER_FORMATS or PLAIN_ROWS in run:
        return []
    found = [
        change
        for change in changes
        if change.setting in TYPED_TEXT and _without_escapes(change.before) == _without_escapes(change.now)
    ]
    rows = [change for change in changes if change.setting == DATA]
    has_other_paths = any(change.is_among(("data.train", "data.val")) for change in changes)
    if rows and not has_other_paths and _last_written(run["data"]) <= file.stat().st_mtime:
        return found + rows
    return found


def _last_written(data: Mapping[str, Any]) -> float:
    """That release recorded the rows only as it read them, so the files' times must stand in for content."""
    times = [0.0]
    for source in filter(None, (data["train"], data["val"])):
        with suppress(RolloutError):  # the built-in task has no file
            times += [path.stat().st_ctime for path in find_files(source)]
    return max(times)


def _without_escapes(value: Any) -> str:
    """The same for a control character, and for the backslash and letter that stand for it."""
    text = json.dumps(value)
    for code, letter in {"u0007": "a", "u000b": "v", "u001b": "e"}.items():
        text = text.replace(code, letter)
    return text.replace("\\", "").replace('"', "")


def task_reader(run: Mapping[str, Any], split_file: Path) -> TaskReader:
    """For a run that goes on, or whose held-out rows are evaluated."""
    if not run.get(BEGAN):
        return TaskReader(read_split(split_file))
    has_split = run["format_version"] not in EARLIER_FORMATS or split_file.exists()
    return _EarlierTaskReader(read_split(split_file) if has_split else None, data=run["data"], **run[BEGAN])


@dataclass(frozen=True, kw_only=True)
class _EarlierTaskReader(TaskReader):
    """Gives a run the prompts that it began with. No row may keep a first-release run from resuming."""

    in_format: int
    with_plain_rows: bool
    data: Mapping[str, Any]
    """The run's stored settings."""

    def read_sets(
        self, data: DataConfig, reader: RowReader, with_train: bool, has_environment: bool
    ) -> tuple[splits.Sets, splits.Sets, Split]:
        settings: dict[str, Any] = vars(reader) | {"reads_extra_columns": False}
        reader = _EarlierRowReader(**settings, in_format=self.in_format, with_plain_rows=self.with_plain_rows)
        split = self.split or self._redrawn_split(data, reader, has_environment)
        return splits.read_sets(data, reader, split, with_train, has_environment)

    def problems(
        self,
        examples: list[Example],
        dataset: str | None,
        encoder: PromptEncoder,
        config: TrainConfig,
        limit: PromptLimit,
    ) -> list[Problem]:
        if not self.with_plain_rows:
            return super().problems(examples, dataset, encoder, config, limit)
        problems, refusals = [], []
        for example in examples:
            try:
                require_answer(example, own_rewards(example, config))
                problems.append(Problem(encoder.encode(example), example, dataset))
            except RolloutError as error:
                refusals.append(f"{example.origin}: {error}")
                with suppress(RolloutError):
                    require_answer(example, own_rewards(example, config))
                    problems.append(Problem(encoder.encode_as_given(example), example, dataset))
        if not problems:
            raise RolloutError(refusals[0])
        if refusals:
            logger.warning(
                "%s A new run would refuse %d such rows. This one uses their prompts alone, "
                "and leaves out %d.",
                refusals[0],
                len(refusals),
                len(examples) - len(problems),
            )
        return without_overlong(problems, replace(limit, data=replace(limit.data, overlong="drop")))

    def _redrawn_split(self, given: DataConfig, reader: RowReader, has_environment: bool) -> Split:
        """The split that the run's release made, from the run's own files if they can still be read."""
        val_size = self.data["val_size"]
        data = replace(given, train=self.data["train"], val=self.data["val"], val_size=val_size)
        try:
            train, val_files = splits.read_sources(data, reader, with_train=True)
        except RolloutError:  # they may have moved to where the job says
            data = given
            train, val_files = splits.read_sources(data, reader, with_train=True)
        sources, has_reset = splits.sources(data.train), reader.has_reset
        split = new_split(splits.all_rows(train, val_files), has_environment, has_reset)
        held_out = splits.all_rows({}, val_files)
        if data.val is None:
            logger.warning(
                "An earlier release did not store this run's held-out prompts. They are drawn again as it "
                "drew them, which gives the same ones unless rows have been added, removed or moved since."
            )
            val = {name: draw_rows(train[name], sources[name], val_size, has_reset) for name in sources}
            held_out, split = splits.all_rows(val, {}), splits.validating_on(val, val_size, split)
        as_written = {written_prompt(example, has_reset) for example in held_out}
        trained: list[Example] = []
        for name, source in sources.items():
            # It left out only rows with the very same spelling, and no file's rows for the sake of data.val.
            left_out = as_written if data.val is None or splits.is_generated(source) else set()
            for example in train[name]:
                side = held_out if written_prompt(example, has_reset) in left_out else trained
                side.append(example)
        return split.holding_out(split.keys(held_out)).training_on(split.keys(trained))


@dataclass(frozen=True, kw_only=True)
class _EarlierRowReader(RowReader):
    in_format: int
    with_plain_rows: bool

    def read_by_file(self, source: str) -> list[list[Example]]:
        """Format 1 validated on the first rows of all files together, and not on some of each."""
        return [list(self.read(source))] if self.in_format == 1 else super().read_by_file(source)

    def read_file(self, path: Path) -> Iterator[Example]:
        """Of a row that a new run would refuse, the first release read only the prompt and the answer."""
        if not self.with_plain_rows:
            yield from super().read_file(path)
            return
        plain_reader = replace(self, ignore_columns=(*CONTEXT_KEYS, "history"), last_reply="reference")
        has_warned = False
        for origin, row, from_arrow in self.rows(path):
            try:
                yield self.example(row, origin, from_arrow)
            except RolloutError as error:
                if not has_warned:
                    outcome = "This run reads only the prompt and answer of such rows, or leaves them out."
                    logger.warning("%s %s %s", origin, error, outcome)
                has_warned = True
                with suppress(RolloutError):
                    yield plain_reader.example(row, origin, from_arrow)
