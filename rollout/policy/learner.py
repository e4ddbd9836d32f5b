"""The half of `Policy` that trains: its calls, over any set of trainer ranks."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from rollout.config import PolicyConfig
from rollout.engine.sizing import choose_dtype
from rollout.engine.text import TextCodec
from rollout.errors import RolloutError, require_choice, require_integer, require_number
from rollout.models.registry import read_config
from rollout.models.rotary import longest_context
from rollout.models.vision.families import placeholder_ids_of
from rollout.policy.accumulation import Accumulation, Call
from rollout.policy.batches import checked, deal_out
from rollout.policy.custom_loss import CustomLoss, differentiate
from rollout.policy.images import TrainerImages
from rollout.policy.saves import saved_version, saving
from rollout.training.algorithm.hooks import HookSource, find_hook_code
from rollout.training.algorithm.losses import CROSS_ENTROPY, LOSSES, VALUE
from rollout.training.batch_loss import LossSpec, PassResult, summed_metrics
from rollout.training.guard import LogprobGap, gap_limit
from rollout.training.optimizer import learning_rates
from rollout.training.rank import Role, TrainingRank
from rollout.training.sequences import TokenSequence
from rollout.training.sharded_state import write_checksums
from rollout.user_code import UserCode
from rollout.weights.files import find_model, find_tokenizer
from rollout.workers.calls import pickled_by_value

Result = TypeVar("Result")
Loss = str | UserCode | Callable[..., Any] | None
METRIC_GROUPS: dict[Role, str] = {"policy": "train", "critic": "critic"}
SAVE_POLL_S = 0.05


class TrainerRanks(Protocol):
    device_type: str

    def call_ranks(self, method: Callable[..., Result], arguments: Sequence[tuple]) -> list[Result]:
        """Calls a method of each rank's `TrainingRank`, with that rank's arguments."""

    def require_shared(self, folder: Path) -> None:
        """Refuses a folder that some rank cannot write to."""


class Learner:
    def __init__(self, config: PolicyConfig, ranks: TrainerRanks) -> None:
        self.config = config
        self.version = 0
        """Of the weights. Each `optim_step` adds one, or else each whole `transaction`."""
        self._ranks = ranks
        self._model_folder = find_model(config.model.path, weights=False)
        self._adapter_folder = find_tokenizer(config.lora.path)
        self._model_config = read_config(self._model_folder)
        dtype = choose_dtype(config.model.dtype, ranks.device_type)
        self._gap_limit = gap_limit(config, self._model_config, dtype)
        self._images = TrainerImages(config)
        self._revision = 0
        """Counts the changes that were kept. Unlike the version, a load never turns it back."""
        self._in_transaction = self._has_failed = False
        self._stepped: set[Role] = set()
        """In the open transaction."""
        # What the ranks must do before their next call. It waits till then, so that Ctrl-C returns at once.
        self._must_settle = self._must_zero_grad = False
        self._start_accumulating()

    @cached_property
    def _codec(self) -> TextCodec:
        return self.config.text_codec()

    @property
    def tokenizer(self) -> Any:
        """The model's, from transformers. None if it has none."""
        return self._codec.tokenizer

    def logprobs(self, sequences: Iterable[TokenSequence], model: Role = "policy") -> list[torch.Tensor]:
        """For each sequence, those of its targets. The critic gives their values."""
        self._require_model(model)
        sequences = self._checked(sequences)
        scored = [each for each in sequences if each.target_count]
        batches = deal_out(scored, self.config.workers) if scored else []
        arguments = [([scored[place] for place in places], model) for places in batches]
        results = self._call_ranks(TrainingRank.logprobs, arguments) if scored else []
        logprobs = _by_sequence(_in_given_order(scored, batches, results), sequences)
        if model == "policy" and self._in_transaction:
            self._compare(sequences, logprobs)
        return [torch.from_numpy(each) for each in logprobs]

    def forward_backward(
        self, sequences: Iterable[TokenSequence], loss: Loss = None, *, decoupled: bool = False
    ) -> list[torch.Tensor]:
        """Adds to the gradient, and returns what `logprobs` would. The default loss is `algorithm.loss`.

        A target's old log-prob is its `old_logprobs`, or else that of the weights which drew it. With
        `decoupled` it is that of the present weights, and importance weights correct for the older ones.
        """
        sequences = self._checked(sequences)
        return self._accumulate(sequences, self._call(sequences, loss, decoupled))

    def forward_backward_custom(
        self, sequences: Iterable[TokenSequence], function: CustomLoss
    ) -> list[torch.Tensor]:
        """`function(sequences, logprobs)` runs here, and returns a loss, or that and a dict of metrics."""
        sequences = self._checked(sequences)
        loss, gradients, metrics = differentiate(function, sequences, self.logprobs(sequences))
        # Cross-entropy under these weights has the same gradient.
        weighted = [
            each.with_columns(weights=-gradient) for each, gradient in zip(sequences, gradients, strict=True)
        ]
        scored = [each for each in weighted if each.target_count]
        return self._accumulate(sequences, Call(scored, self._spec(CROSS_ENTROPY), metrics, loss))

    def evaluate(self, sequences: Iterable[TokenSequence], loss: Loss = None) -> dict[str, float]:
        """The loss and its metrics, with no gradient."""
        call = self._call(self._checked(sequences), loss, decoupled=True)
        if not call.sequences:
            raise RolloutError("The sequences have no targets to evaluate.")
        apart = Accumulation(self.config, partial(self._run_passes, _role_of(call)))
        apart.calls.append(call)
        metrics = apart.metrics(apart.complete(learns=False))
        return {name.removeprefix("train/"): value for name, value in metrics.items()}

    def optim_step(self, learning_rate: float | None = None) -> dict[str, float]:
        """Steps on all calls since the last step. The default rate follows the settings' schedule.

        If it fails, the weights and the optimizer are as they were, and those calls are dropped.
        """
        if learning_rate is not None:
            require_number("learning_rate", learning_rate, 0)
        if not any(each.calls for each in self._accumulations.values()):
            raise RolloutError(
                "There is no gradient to step on. Call forward_backward with some targets first."
            )
        with self.transaction():
            metrics = self._gap.require_within(self._gap_limit, self.config.exact)
            rates = learning_rates(self.config, self.version, learning_rate)
            for role, accumulation in self._accumulations.items():
                if accumulation.calls:
                    metrics |= self._step(role, accumulation, rates[role])
            self._start_accumulating()
        return metrics

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """The block's steps make one version. If it raises, all of them are undone."""
        if self._in_transaction:
            try:
                yield
            except BaseException:
                self._has_failed = True
                raise
            return
        if self._must_settle:  # or a block with no calls would keep the steps of one that failed
            self._catch_up()
        self._in_transaction = True
        try:
            yield
            self._require_no_failure()
            self._revision, self.version = self._revision + 1, self.version + 1
        except BaseException:
            self._start_accumulating()
            raise
        finally:
            self._in_transaction = self._has_failed = False
            self._stepped.clear()
            self._must_settle = True
            self._forget_gradients()

    def with_frozen_logprobs(self, sequences: Iterable[TokenSequence]) -> list[TokenSequence]:
        """With those of any reference and teacher, which a loss would otherwise compute in each call."""
        sequences = list(sequences)
        used: dict[Role, object] = {
            "reference": self.config.algorithm.has_reference,
            "teacher": self.config.teacher.path,
        }
        for role in filter(used.get, used):
            column = f"{role}_logprobs"
            lacking = [place for place, each in enumerate(sequences) if getattr(each, column) is None]
            found = self.logprobs([sequences[place] for place in lacking], role)
            for place, values in zip(lacking, found, strict=True):
                sequences[place] = sequences[place].with_columns(**{column: values.numpy()})
        return sequences

    def save(self, folder: str | os.PathLike[str], *, weights_only: bool = False) -> None:
        """A model or an adapter that transformers loads and, unless `weights_only`, all that `load` needs."""
        with self._staging(folder) as staging:
            self._call_all(TrainingRank.save, staging, weights_only)

    @cached_property
    def saves_in_background(self) -> bool:
        return self._call_all(TrainingRank.saves_in_background)[0]

    @contextmanager
    def saving_in_background(
        self, folder: Path, weights_only: bool, while_waiting: Callable[[], None]
    ) -> Iterator[None]:
        """For `rollout train`. Entering fixes what is saved, and leaving waits until it is written.

        Another thread may leave the block while this one trains on. `while_waiting` may raise, to give up.
        """
        with self._staging(folder) as staging:
            self._call_all(TrainingRank.begin_save, staging, weights_only)
            timeout_s = self.config.recovery.trainer_timeout_s
            deadline = time.monotonic() + timeout_s
            yield
            while any(self._ask_ranks(TrainingRank.is_saving, staging, while_waiting)):
                if time.monotonic() > deadline:
                    raise RolloutError(
                        f"it was still being written after {timeout_s:g} s (see recovery.trainer_timeout_s)"
                    )
                time.sleep(SAVE_POLL_S)
            write_checksums(self._ask_ranks(TrainingRank.finish_save, staging, while_waiting))

    def load(self, folder: str | os.PathLike[str], *, version: int | None = None) -> None:
        """Returns to the state that `save` wrote, and drops the gradient."""
        if self._in_transaction:
            raise RolloutError("A load cannot be part of a transaction. Call it before or after the block.")
        path = Path(folder).expanduser().resolve()
        if not path.is_dir():
            raise RolloutError(f"{path} is not a folder. Give one that save wrote.")
        version = saved_version(path) if version is None else version
        require_integer("version", version, 0)
        with self.transaction():
            self._call_all(TrainingRank.load, path)
            self._start_accumulating()
        self.version = version

    @contextmanager
    def _staging(self, folder: str | os.PathLike[str]) -> Iterator[Path]:
        self._require_no_steps("save")
        path = Path(folder).expanduser().resolve()
        if path in (folder.resolve() for folder in (self._model_folder, self._adapter_folder) if folder):
            raise RolloutError(f"{path} is the model that this policy started from. Choose another folder.")
        with saving(path, self.version) as staging:
            self._ranks.require_shared(staging)
            yield staging

    def _ask_ranks(
        self, method: Callable[[TrainingRank, Path], Result], folder: Path, while_waiting: Callable[[], None]
    ) -> list[Result]:
        """About a save, from any thread and whoever has the device."""
        while_waiting()
        return self._ranks.call_ranks(method, [(folder,)] * self.config.workers)

    def _start_accumulating(self) -> None:
        self._gap = LogprobGap()
        self._accumulations = {
            role: Accumulation(self.config, partial(self._run_passes, role)) for role in METRIC_GROUPS
        }

    def _forget_gradients(self) -> None:
        self._must_zero_grad = True
        for accumulation in self._accumulations.values():
            accumulation.forget_gradients()

    def _call(self, sequences: list[TokenSequence], loss: Loss, decoupled: bool) -> Call:
        source, scored = self._loss_source(loss), [each for each in sequences if each.target_count]
        if source == CROSS_ENTROPY:
            scored = [self._at_temperature_1(each) for each in scored]
        elif source == VALUE:
            self._require_model("critic")
            _require_columns(scored, source, "returns", "old_values")
        else:
            if source in LOSSES and not self.config.algorithm.teacher_coef:
                _require_columns(scored, source, "advantages")
            scored = self.with_frozen_logprobs(scored)
        return Call(scored, self._spec(source, decoupled))

    def _spec(self, source: HookSource, decoupled: bool = False) -> LossSpec:
        fresh_version = None if "policy" in self._stepped else self.version
        return LossSpec(source, self.version + 1, fresh_version, decoupled)

    def _loss_source(self, loss: Loss) -> HookSource:
        loss = self.config.algorithm.loss if loss is None else loss
        if isinstance(loss, UserCode) or loss in (CROSS_ENTROPY, VALUE):
            return loss
        if isinstance(loss, str):
            return find_hook_code("loss", loss) or loss
        if not callable(loss):
            raise RolloutError(f"loss must be a name or a function of LossInputs, not {loss!r}.")
        return pickled_by_value(loss)

    def _at_temperature_1(self, sequence: TokenSequence) -> TokenSequence:
        if (sequence.temperature or self.config.sampling.temperature) == 1:
            return sequence
        return replace(sequence, temperature=1.0, logprobs=None)

    def _accumulate(self, sequences: list[TokenSequence], call: Call) -> list[torch.Tensor]:
        if not call.sequences:
            return [torch.empty(0) for _ in sequences]
        result = self._accumulations[_role_of(call)].add(call)
        if _role_of(call) == "policy":
            self._compare(call.sequences, _by_sequence(result.logprobs, call.sequences))
        return [torch.from_numpy(each) for each in _by_sequence(result.logprobs, sequences)]

    def _compare(self, sequences: list[TokenSequence], logprobs: list[np.ndarray]) -> None:
        if "policy" not in self._stepped:
            self._gap.add(sequences, logprobs, self.version)

    def _run_passes(self, role: Role, call: Call, scales: list[float], learns: bool) -> PassResult:
        batches = deal_out(call.sequences, self.config.workers)
        arguments = [
            (
                [call.sequences[place] for place in places],
                [scales[place] for place in places],
                role,
                call.spec,
                learns,
            )
            for places in batches
        ]
        results = self._call_ranks(TrainingRank.forward_backward, arguments)
        logprobs = _in_given_order(call.sequences, batches, [result.logprobs for result in results])
        return PassResult(logprobs, math.fsum(result.loss for result in results), summed_metrics(results))

    def _step(self, role: Role, accumulation: Accumulation, rate: float) -> dict[str, float]:
        self._stepped.add(role)
        while True:
            gradient_scale = accumulation.complete()
            stepped = self._call_all(TrainingRank.optim_step, role, rate, gradient_scale)[0]
            if stepped is not None:
                break
            accumulation.forget_gradients()  # it overflowed float16, and is made again so that none is lost
        metrics = accumulation.metrics(gradient_scale) | stepped | {"learning_rate": rate}
        group = METRIC_GROUPS[role]
        return {name if "/" in name else f"{group}/{name}": value for name, value in metrics.items()}

    def _call_all(self, method: Callable[..., Result], *arguments: Any) -> list[Result]:
        return self._call_ranks(method, [arguments] * self.config.workers)

    def _call_ranks(self, method: Callable[..., Result], arguments: Sequence[tuple]) -> list[Result]:
        self._require_no_failure()
        try:
            self._catch_up()
            return self._ranks.call_ranks(method, arguments)
        except BaseException:  # the ranks may have added a part of its gradient, or have dropped it all
            self._forget_gradients()
            raise

    def _catch_up(self) -> None:
        if self._must_settle:
            self._ranks.call_ranks(TrainingRank.settle, [(self._revision,)] * self.config.workers)
        elif self._must_zero_grad:
            self._ranks.call_ranks(TrainingRank.zero_grad, [()] * self.config.workers)
        self._must_settle = self._must_zero_grad = False

    def _checked(self, sequences: Iterable[TokenSequence]) -> list[TokenSequence]:
        # Another model need score only the ids that can be drawn, and filters choose among those.
        only_drawable = self.config.other_models or self.config.sampling.params().filters
        vocab_size = self._codec.vocab_limit if only_drawable else self._model_config.vocab_size
        listed = checked(sequences, vocab_size, longest_context(self._model_config))
        if not (placeholder_ids_of(self._model_config) or any(each.images for each in listed)):
            return listed
        return [
            self._images.with_layout(each, each.origin or f"Sequence {place}")
            for place, each in enumerate(listed)
        ]

    def _require_model(self, role: Role) -> None:
        config = self.config
        remedies = {
            "policy": None,
            "reference": None if config.algorithm.has_reference else "algorithm.keep_reference=true",
            "teacher": None if config.teacher.path else "teacher.path",
            "critic": None if config.algorithm.has_critic else "algorithm=ppo",
        }
        require_choice("model", role, remedies)
        if remedies[role]:
            raise RolloutError(f"This policy has no {role}. Set {remedies[role]}.")

    def _require_no_steps(self, action: str) -> None:
        if self._stepped:
            raise RolloutError(f"The transaction's steps may still be undone, so {action} after its block.")

    def _require_no_failure(self) -> None:
        if self._has_failed:
            raise RolloutError("A step of this transaction failed, so all of its steps are undone.")


def _role_of(call: Call) -> Role:
    return "critic" if call.spec.source == VALUE else "policy"


def _require_columns(sequences: list[TokenSequence], loss: object, *columns: str) -> None:
    for column in columns:
        if lacking := sum(getattr(each, column) is None for each in sequences):
            raise RolloutError(
                f"The loss {loss} needs {column}, which {lacking} of {len(sequences)} sequences lack. "
                f'Give them as from_sample(..., {column}=...), or choose loss="cross_entropy".'
            )


def _by_sequence(values: np.ndarray, sequences: Sequence[TokenSequence]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([each.target_count for each in sequences], dtype=int))[:-1]


def _in_given_order(
    sequences: Sequence[TokenSequence], batches: list[list[int]], values_by_rank: list[np.ndarray]
) -> np.ndarray:
    by_place: Mapping[int, np.ndarray] = {
        place: part
        for places, values in zip(batches, values_by_rank, strict=True)
        for place, part in zip(
            places, _by_sequence(values, [sequences[each] for each in places]), strict=True
        )
    }
    return np.concatenate([np.empty(0, np.float32), *(by_place[place] for place in range(len(sequences)))])
