"""The loss of one rank's batch, which a trainer takes micro-batch by micro-batch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rollout.config import AlgorithmConfig
from rollout.errors import RolloutError
from rollout.training.algorithm.hooks import Hook, HookSource, Results
from rollout.training.algorithm.inputs import LossInputs
from rollout.training.algorithm.losses import CROSS_ENTROPY, VALUE, value_losses
from rollout.training.algorithm.objective import token_losses
from rollout.training.sequences import TokenSequence, by_episode

FROZEN_COLUMNS = ("reference_logprobs", "teacher_logprobs")
Values = tuple[torch.Tensor, ...]
"""Tensors with an entry for each target, such as log-probs and entropies."""


@dataclass(frozen=True)
class LossSpec:
    source: HookSource
    step: int
    fresh_version: int | None
    """Targets of this weight version were drawn by the present weights. None if there are none."""
    decoupled: bool = False
    """Whether the present weights are the old policy even of targets that older ones drew."""

    @property
    def is_policy_loss(self) -> bool:
        return self.source not in (CROSS_ENTROPY, VALUE)


@dataclass(frozen=True)
class PassResult:
    logprobs: np.ndarray
    """Of all the batch's targets, end to end."""
    loss: float
    metrics: dict[str, tuple[float, float]]
    """Each one's sum, and how many values that has."""


class BatchLoss:
    def __init__(
        self,
        sequences: list[TokenSequence],
        scales: Sequence[float],
        spec: LossSpec,
        config: AlgorithmConfig,
        device: torch.device,
    ) -> None:
        """Each sequence's loss is multiplied by its scale, and by its own weights if it has any."""
        self._spec, self._config = spec, config
        self._hook = Hook("loss", config, spec.source) if spec.is_policy_loss else None
        self._lengths = [sequence.target_count for sequence in sequences]
        columns = self._columns(sequences, scales)
        self._names = list(columns)
        # One copy now, as a copy between two passes would make the host wait for the GPU.
        table = torch.from_numpy(np.stack(list(columns.values()))).to(device)
        self._tables = table.split(self._lengths, dim=1) if sequences else ()
        is_by_sample = config.ratio == "sample" or config.importance.startswith("sequence")
        self.reads_whole_samples = self._hook is not None and (is_by_sample or not self._hook.is_built_in)
        """Whether a token's loss may depend on the other tokens of its episode."""
        places = range(len(sequences))
        samples = by_episode(sequences) if self.reads_whole_samples else [[place] for place in places]
        self._sample_of = {place: tuple(sample) for sample in samples for place in sample}
        moves = [torch.is_grad_enabled() and self._moves(each) for each in sequences]
        self.needs_gradient = [any(moves[each] for each in self._sample_of[place]) for place in places]
        """False for a sequence that adds nothing to the gradient, and so needs only a forward pass."""
        self._previews: dict[int, Values] = {}
        self._logprobs: dict[int, torch.Tensor] = {}
        self._terms: list[torch.Tensor] = []
        self._metrics: defaultdict[str, list[Values]] = defaultdict(list)
        self._failure: RolloutError | None = None

    def __call__(
        self,
        places: Sequence[int],
        logprobs: torch.Tensor,
        entropies: torch.Tensor,
        full_logprobs: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The term of the sequences at these places, from their targets' values, end to end.

        `full_logprobs` are over every id, if `logprobs` leave out those that the sampler could not draw.
        """
        lengths = [self._lengths[place] for place in places]
        if logprobs.shape != (sum(lengths),):
            raise RolloutError(
                f"The trainer gave its loss log-probs of shape {list(logprobs.shape)} for sequences with "
                f"{sum(lengths)} targets."
            )
        if not places or self._failure:
            return logprobs.sum() * 0
        full = logprobs.detach() if full_logprobs is None else full_logprobs
        self._logprobs |= dict(zip(places, full.split(lengths), strict=True))
        samples = dict.fromkeys(self._sample_of[place] for place in places)
        read = [place for sample in samples for place in sample]
        table = torch.cat([self._tables[place] for place in read], dim=1)
        columns = dict(zip(self._names, table, strict=True))
        sample_lengths = [sum(self._lengths[place] for place in sample) for sample in samples]
        try:
            values = self._values_of(read, places, (logprobs, entropies, full))
            losses, metrics = self._token_losses(columns, sample_lengths, *values)
        except RolloutError as error:  # raised at the end, or other ranks would wait for this one's passes
            self._failure = error
            return logprobs.sum() * 0
        # The other parts of an episode add to these places' gradient, and are reported with their own pass.
        terms = losses * columns["weights"]
        self._terms.append(self._part_of(terms.detach(), read, places).sum())
        counts = self._part_of(columns["multiplicity"], read, places)
        for name, per_token in metrics.items():
            self._metrics[name].append((self._part_of(per_token, read, places), counts))
        return terms.sum()

    def lacks_part_of_an_episode(self, places: Sequence[int]) -> bool:
        return not {each for place in places for each in self._sample_of[place]} <= set(places)

    def preview(
        self,
        places: Sequence[int],
        logprobs: torch.Tensor,
        entropies: torch.Tensor,
        full_logprobs: torch.Tensor | None = None,
    ) -> None:
        """Takes the values of a pass without gradients, for the calls that lack these sequences."""
        if places:
            full = logprobs if full_logprobs is None else full_logprobs
            self._previews |= self._by_place(places, (logprobs, entropies, full))

    def result(self) -> PassResult:
        if self._failure:
            raise self._failure
        if len(self._logprobs) < len(self._lengths):
            raise RolloutError("The trainer's forward_backward did not give every sequence to its loss.")
        metrics = {}
        for name, parts in self._metrics.items():
            values, counts = (torch.cat(column).double() for column in zip(*parts, strict=True))
            # A metric that a loss gave as one number is on the host.
            total, count = torch.stack([(values.to(counts) * counts).sum(), counts.sum()]).tolist()
            metrics[name] = total, count
        return PassResult(
            end_to_end([self._logprobs[place] for place in range(len(self._lengths))]),
            torch.stack(self._terms).sum().item() if self._terms else 0.0,
            metrics,
        )

    def _by_place(self, places: Sequence[int], values: Values) -> dict[int, Values]:
        parts = (each.split([self._lengths[place] for place in places]) for each in values)
        return dict(zip(places, zip(*parts, strict=True), strict=True))

    def _values_of(self, read: list[int], places: Sequence[int], given: Values) -> Values:
        """Of the sequences at `read`, from what is given for those at `places`, or else was previewed."""
        if read == list(places):
            return given
        known = self._previews | self._by_place(places, given)
        if not known.keys() >= set(read):
            raise RolloutError(
                "The trainer gave its loss only some sequences of an episode. With algorithm.ratio=sample, "
                "importance by sequence or your own loss, give all that have one `episode` together."
            )
        return tuple(map(torch.cat, zip(*(known[place] for place in read), strict=True)))

    def _part_of(self, values: torch.Tensor, read: list[int], places: Sequence[int]) -> torch.Tensor:
        """From those of the sequences at `read`, those at `places`."""
        if len(read) == len(places):
            return values
        parts = self._by_place(read, (values,))
        return torch.cat([parts[place][0] for place in places])

    def _token_losses(
        self,
        columns: dict[str, Any],
        lengths: list[int],
        logprobs: torch.Tensor,
        entropies: torch.Tensor,
        full_logprobs: torch.Tensor,
    ) -> Results:
        if self._spec.source == VALUE:
            return value_losses(logprobs, columns["old_values"], columns["returns"], self._config.value_clip)
        if self._hook is None:
            return -logprobs, {"train/entropy": entropies.detach()}
        present = logprobs.detach()
        log_masses = full_logprobs - present  # what was given is over every id, and is normalised likewise
        old = torch.where(columns["old_logprobs"].isnan(), present, columns["old_logprobs"] - log_masses)
        # Filters shift the frozen models' log-probs too, so that a KL stays one between whole distributions.
        shift = log_masses * columns["is_filtered"] if "is_filtered" in columns else 0
        frozen = {name: columns[name] - shift if name in columns else None for name in FROZEN_COLUMNS}
        inputs = LossInputs(
            logprobs=logprobs,
            entropies=entropies,
            old_logprobs=old,
            rollout_logprobs=torch.where(columns["logprobs"].isnan(), old, columns["logprobs"] - log_masses),
            reference_logprobs=frozen["reference_logprobs"],
            teacher_logprobs=frozen["teacher_logprobs"],
            advantages=columns["advantages"],
            sample_lengths=lengths,
            step=self._spec.step,
            config=self._config,
        )
        losses, metrics = token_losses(self._hook, inputs)
        if "is_filtered" in columns:
            metrics["train/kept_probability"] = log_masses.exp()
        return losses, metrics

    def _columns(self, sequences: list[TokenSequence], scales: Sequence[float]) -> dict[str, np.ndarray]:
        def column(parts: list[Any], missing: float = np.nan) -> np.ndarray:
            filled = [
                np.full(length, missing, np.float32) if part is None else part
                for part, length in zip(parts, self._lengths, strict=True)
            ]
            return np.concatenate([np.empty(0, np.float32), *filled], dtype=np.float32)

        weights = column([each.weights for each in sequences], missing=1)
        columns = {"weights": weights * np.repeat(np.array(scales, np.float32), self._lengths)}
        columns["multiplicity"] = np.array([each.multiplicity for each in sequences], np.float32).repeat(
            self._lengths
        )
        if self._hook:
            columns["logprobs"] = column([each.logprobs for each in sequences])
            columns["old_logprobs"] = column([self._old_logprobs(each) for each in sequences])
            # With a teacher, its term may be the whole advantage. Else a loss that uses them is not finite.
            missing = 0 if self._config.teacher_coef else np.nan
            columns["advantages"] = column([each.advantages for each in sequences], missing)
            if any(each.filters for each in sequences):
                is_filtered = np.array([bool(each.filters) for each in sequences], np.float32)
                columns["is_filtered"] = is_filtered.repeat(self._lengths)
        for name in (*FROZEN_COLUMNS, "old_values", "returns"):
            parts = [getattr(each, name) for each in sequences]
            if all(part is not None for part in parts):
                columns[name] = column(parts)
        return columns

    def _old_logprobs(self, sequence: TokenSequence) -> np.ndarray | None:
        """None or NaN stands for those of this pass."""
        if sequence.old_logprobs is not None or sequence.logprobs is None or self._spec.decoupled:
            return sequence.old_logprobs
        if sequence.weight_versions is None:
            return sequence.logprobs
        return np.where(sequence.weight_versions == self._spec.fresh_version, np.nan, sequence.logprobs)

    def _moves(self, sequence: TokenSequence) -> bool:
        if sequence.weights is not None and not sequence.weights.any():
            return False
        if self._hook is None or not self._hook.is_built_in or self._config.has_other_terms:
            return True
        return bool(sequence.advantages.any())


def summed_metrics(results: Iterable[PassResult]) -> dict[str, tuple[float, float]]:
    metrics: dict[str, tuple[float, float]] = {}
    for result in results:
        for name, (total, count) in result.metrics.items():
            total_so_far, count_so_far = metrics.get(name, (0.0, 0))
            metrics[name] = total_so_far + total, count_so_far + count
    return metrics


def end_to_end(parts: list[torch.Tensor]) -> np.ndarray:
    return torch.cat(parts).detach().float().cpu().numpy() if parts else np.empty(0, np.float32)
