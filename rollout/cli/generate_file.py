"""`rollout generate data.path=FILE output=FILE`: samples for every row, as JSONL."""

import logging
import secrets
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from rollout.chat.templates import ChatFormat
from rollout.chat.transcripts import Transcriber
from rollout.config import GenerateConfig
from rollout.controller.changes import DATA
from rollout.controller.checkpoints import FORMAT_VERSION
from rollout.controller.migrate import upgrade
from rollout.controller.pinned_models import PinnedModels
from rollout.controller.record import Record, models_of
from rollout.controller.stopping import StopSignals
from rollout.data.formats import CODECS, FORMATS
from rollout.data.prompt_file import PromptFile
from rollout.data.prompts import Problem, PromptEncoder, PromptLimit
from rollout.engine.requests import derive_key
from rollout.engine.sizing import DEFAULT_BATCH_SIZE
from rollout.engine.step_loop import StepLoop
from rollout.errors import RolloutError, Stopped, list_some
from rollout.models.registry import read_config
from rollout.models.rotary import context_length
from rollout.tracking.generations import (
    Generations,
    as_line,
    open_generations,
    settings_path,
    stored_settings,
)
from rollout.tracking.logs import Row
from rollout.tracking.progress import ProgressDisplay
from rollout.types import Group, Prompt, SamplingParams
from rollout.weights.files import find_model
from rollout.workers.standalone import open_engine

logger = logging.getLogger(__name__)
BATCHES_IN_FLIGHT = 2  # so that a sample is waiting whenever one ends
MAX_HELD_BYTES = 2**28  # of lines that wait for an earlier row


def generate_file(config: GenerateConfig, source: str, *, raw: bool, with_ids: bool) -> None:
    path = _output_path(config.output)
    stored = stored_settings(path)
    started, seed = _time_and_seed(stored, path)
    seed = seed if config.seed is None else config.seed
    models = PinnedModels()
    models.recall(upgrade(stored or {}, config))
    config = models.pin(config)

    model_config, text = read_config(find_model(config.model.path, weights=False)), config.text_codec()
    if text.tokenizer is None:
        raise RolloutError(f"{config.model.path} has no tokenizer, which a data file needs. Add its files.")
    chat = ChatFormat(text, config.data.chat_template_options)
    text.pin_time(started)
    encoder = PromptEncoder(text, chat, config.data.system_prompt, tools=())
    prompts = PromptFile(
        source, config.data, encoder.encode_without_template if raw else encoder.encode, path
    )
    params = config.sampling.params(seed=seed)
    context = context_length(model_config, config.engine.max_model_len, "engine.max_model_len")
    limit = PromptLimit(config.data, context, params.max_tokens)
    survey = prompts.survey(limit)
    settings = _settings(config) | {
        "seed": seed,
        "--raw": raw,
        "--json": with_ids,
        DATA: survey.fingerprint,
        "started": started.isoformat(),
    }
    record = Record(settings, models_of(config, models.names))

    with open_generations(path) as output:
        if stored := stored_settings(path):  # again, now that no other job can write
            _require_same(upgrade(stored, config), record, path)
            output.resume()
        else:
            output.begin({"format_version": FORMAT_VERSION} | record.content)
        if output.rows >= survey.rows:
            return ProgressDisplay(0).say(f"{path} already has all {survey.rows} rows.")
        max_model_len = config.engine.max_model_len or survey.longest_prompt + params.max_tokens
        batch_size = config.engine.max_batch_size or DEFAULT_BATCH_SIZE
        in_flight = BATCHES_IN_FLIGHT * batch_size * config.workers // config.tensor_parallel
        job = _Job(output, params, limit.tokens, Transcriber(chat, config.sampling.stop), with_ids)
        try:
            with StopSignals(), ProgressDisplay(survey.rows) as display:
                display.say(f"Generating {survey.rows - output.rows} of {survey.rows} rows into {path}")
                with open_engine(config, max_model_len=max_model_len) as engine:
                    max_requests = max(2, in_flight // params.n)
                    job.run(engine.step_loop, prompts.problems(output.rows), max_requests, display)
                if output.rows != survey.rows:
                    raise RolloutError(f"{source} changed while it was read. Delete {path}, and start again.")
                display.say(f"Wrote {survey.rows} rows to {path}")
        except Stopped as stop:
            stop.add_note(f"{path} has {output.rows} of {survey.rows} rows. The same command continues it.")
            raise


@dataclass
class _Job:
    output: Generations
    params: SamplingParams
    max_prompt_tokens: int
    transcriber: Transcriber
    with_ids: bool

    def run(
        self, loop: StepLoop, problems: Iterator[Problem], max_requests: int, display: ProgressDisplay
    ) -> None:
        """Rows end in any order, and are written in the input's."""
        rows = enumerate(problems, start=self.output.rows)
        requests: dict[Future[Group], tuple[int, Problem]] = {}
        ended: deque[Future[Group]] = deque()
        held: dict[int, bytes] = {}
        held_bytes = errors = 0
        has_rows = True
        while has_rows or requests:
            lines: dict[int, bytes] = {}
            while has_rows and len(requests) + len(lines) < max_requests and held_bytes < MAX_HELD_BYTES:
                row, problem = next(rows, (-1, None))
                if problem is None:
                    has_rows = False
                elif len(problem.prompt_ids) > self.max_prompt_tokens:
                    lines[row] = self._line(row, problem, None)
                else:
                    # A seed for each row: the same wherever the job began, and another for a repeated prompt.
                    params = replace(self.params, seed=derive_key(self.params.seed or 0, row))
                    result = loop.submit(Prompt(problem.prompt_ids.tolist(), problem.example.images), params)
                    requests[result] = row, problem
                    result.add_done_callback(ended.append)
            loop.advance()
            while ended:
                result = ended.popleft()
                (row, problem), group = requests.pop(result), result.result()
                lines[row] = self._line(row, problem, group)
                errors += sum(sample.finish_reason == "error" for sample in group.samples)
            held |= lines
            held_bytes += sum(map(len, lines.values()))
            while line := held.pop(self.output.rows, None):
                self.output.append(line)
                held_bytes -= len(line)
            display.show_count(self.output.rows + len(held), "rows")
        if errors:
            logger.warning(
                "%d samples met logits that are not finite, and have the finish_reason error. "
                "If model.dtype is float16, set it to bfloat16.",
                errors,
            )

    def _line(self, row: int, problem: Problem, group: Group | None) -> bytes:
        example = problem.example
        fields: Row = {"origin": example.origin, "columns": example.row, "prompt": example.prompt}
        if group is None:
            return as_line(row, fields | {"samples": [], "skipped": "overlong"})
        samples = []
        for sample in group.samples:
            text = self.transcriber.with_tags(sample, group.prompt_ids).text
            shown: Row = {
                "text": text,
                "tokens": len(sample.token_ids),
                "finish_reason": sample.finish_reason,
            }
            if self.with_ids:
                shown |= {"token_ids": sample.token_ids, "logprobs": sample.logprobs}
            samples.append(shown)
        if self.with_ids:
            fields["prompt_ids"] = group.prompt_ids
        return as_line(row, fields | {"samples": samples})


def _output_path(output: str | None) -> Path:
    if not output:
        raise RolloutError("data.path needs a file for its samples. Add output=samples.jsonl.")
    path = Path(output).expanduser()
    if path.suffix.lower() in CODECS or FORMATS.get(path.suffix.lower()) not in (None, "jsonl", "json"):
        raise RolloutError(f"output={output} would hold plain JSON lines. End its name in .jsonl.")
    return path


def _time_and_seed(stored: Row | None, path: Path) -> tuple[datetime, int]:
    """Those of the first start, since a chat template may print the date."""
    if stored is None:
        return datetime.now(), secrets.randbits(31)
    try:
        return datetime.fromisoformat(stored["started"]), int(stored["seed"])
    except (KeyError, TypeError, ValueError) as error:
        raise RolloutError(
            f"{settings_path(path)} is damaged ({error!r}). Restore it, or choose another output."
        ) from None


def _settings(config: GenerateConfig) -> dict[str, Any]:
    """Those that decide the samples, as against where and how fast they are drawn."""
    model, data = asdict(config.model), asdict(config.data)
    del data["path"]  # the files may move; their rows are compared by fingerprint
    engine = {"quantization": config.engine.quantization, "kv_cache_dtype": config.engine.kv_cache_dtype}
    sampling = asdict(config.sampling)
    policy = {"model": model, "lora": asdict(config.lora), "engine": engine, "exact": config.exact}
    return policy | {"sampling": sampling, "data": data}


def _require_same(stored: Row, record: Record, path: Path) -> None:
    changes = record.changes_since(stored)
    if differences := [
        "the input's rows differ" if change.setting == DATA else str(change) for change in changes
    ]:
        raise RolloutError(
            f"{path} was begun with other settings: {list_some(differences)}. "
            "Give the same ones to continue it, or choose another output."
        )
