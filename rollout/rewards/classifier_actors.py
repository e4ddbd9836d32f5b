"""A transformers sequence classifier in each bundle. Its weights are on the device only during its turn."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from rollout.config import ClassifierConfig, TrainConfig
from rollout.engine.sizing import choose_dtype
from rollout.errors import RolloutError, list_some
from rollout.weights.files import find_model
from rollout.workers.actors import Actor
from rollout.workers.calls import Actors, Deadline
from rollout.workers.lifecycle import Supervisor
from rollout.workers.placement import Bundles


@dataclass(frozen=True)
class ClassifierInput:
    token_ids: tuple[int, ...]
    token_type_ids: tuple[int, ...] | None = None


class ClassifierLost(Exception):
    """An actor died, stalled or crashed."""


class ClassifierActor(Actor):
    def start(self, config: ClassifierConfig) -> bool:
        """Returns whether its inputs may be padded."""
        self._model = model = _load(config, choose_dtype(config.dtype, self.device.type))
        self._host_copies = [(tensor, tensor.data) for tensor in (*model.parameters(), *model.buffers())]
        # A decoder finds its last token by the config's pad id, whatever the tokenizer's is.
        self._pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
        reads_last_position = getattr(model.config, "summary_type", None) == "last"
        has_mask = "attention_mask" in inspect.signature(model.forward).parameters
        return self._pad_id is not None and self._pad_id >= 0 and has_mask and not reads_last_position

    def wake_up(self) -> None:
        for tensor, host_copy in self._host_copies:
            tensor.data = host_copy.to(self.device)

    def sleep(self) -> None:
        for tensor, host_copy in self._host_copies:
            tensor.data = host_copy
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def logits(self, batch: list[ClassifierInput]) -> list[list[float]]:
        inputs = {"input_ids": self._padded([item.token_ids for item in batch], self._pad_id or 0)}
        if len(batch) > 1:
            inputs["attention_mask"] = self._padded([[1] * len(item.token_ids) for item in batch], 0)
        if batch[0].token_type_ids:
            inputs["token_type_ids"] = self._padded([item.token_type_ids or () for item in batch], 0)
        try:
            with torch.no_grad():
                return self._model(**inputs).logits.float().tolist()
        except torch.OutOfMemoryError:
            raise RolloutError(
                f"The classifier ran out of GPU memory on {inputs['input_ids'].numel()} tokens. "
                "Lower classifier.batch_tokens or classifier.max_model_len."
            ) from None

    def _padded(self, rows: Sequence[Sequence[int]], value: int) -> torch.Tensor:
        """On the right, so that every token keeps its position."""
        tensors = [torch.tensor(row) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=value).to(self.device)


class Classifiers(Actors[ClassifierActor]):
    def __init__(self, config: TrainConfig, bundles: Bundles, supervisor: Supervisor) -> None:
        deadline = Deadline(config.recovery.engine_timeout_s, "recovery.engine_timeout_s")
        super().__init__([], deadline, "Classifier")
        self._config, self._bundles, self._supervisor = config, bundles, supervisor
        try:
            self._start()
            self._run([ClassifierInput((0,))])  # a model that does not fit must say so now
        except ClassifierLost as lost:
            raise RolloutError(f"The classifier did not start: {lost}.") from None

    def logits(self, inputs: Sequence[ClassifierInput]) -> list[list[float]]:
        """Takes the devices, and gives them back. After a loss, new actors do it all again."""
        self._supervisor.recovered()
        while True:
            try:
                if not self.handles:
                    self._start()
                return self._run(inputs)
            except ClassifierLost as lost:
                with self._supervisor.restarting(str(lost)):
                    self.close()

    def close(self) -> None:
        self.kill()
        self.handles = []

    def while_waiting(self) -> None:
        self._supervisor.check_for_stop()

    def failed(self, rank: int, reason: str) -> ClassifierLost:
        return ClassifierLost(f"classifier {rank} {reason}")

    def _start(self) -> None:
        config = self._config
        self.handles = [self._bundles.start_actor(ClassifierActor, rank) for rank in range(config.workers)]
        calls = {rank: self.begin(rank, ClassifierActor.start, config.classifier) for rank in self.ranks}
        may_pad = self.wait(calls, Deadline(config.recovery.start_timeout_s, "recovery.start_timeout_s"))[0]
        self._batch_tokens = config.classifier.batch_tokens if may_pad else 1

    def _run(self, inputs: Sequence[ClassifierInput]) -> list[list[float]]:
        batches = batches_by_length([len(item.token_ids) for item in inputs], self._batch_tokens)
        logits: dict[int, list[float]] = {}
        self.call(ClassifierActor.wake_up)
        for first in range(0, len(batches), len(self.ranks)):
            self._supervisor.check_for_stop()
            calls = {
                rank: self.begin(rank, ClassifierActor.logits, [inputs[index] for index in batch])
                for rank, batch in enumerate(batches[first : first + len(self.ranks)])
            }
            for rank, rows in self.wait(calls).items():
                logits.update(zip(batches[first + rank], rows, strict=True))
        self.call(ClassifierActor.sleep)
        return [logits[index] for index in range(len(inputs))]


def batches_by_length(lengths: Sequence[int], batch_tokens: int) -> list[list[int]]:
    """Indices, longest first. A padded batch has at most `batch_tokens`, or else one input."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= batch_tokens:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def _load(config: ClassifierConfig, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForSequenceClassification  # slow to import
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    assert config.path is not None
    folder = find_model(config.path, weights=True)
    try:
        model, report = AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # transformers' errors have no common base
        raise RolloutError(f"Cannot load the classifier {config.path}: {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise RolloutError(
            f"The classifier {config.path} lacks {list_some(missing)}, so its scores would be random. "
            "Give a trained reward model."
        )
    model.config.get_text_config().use_cache = False
    return model.eval()
