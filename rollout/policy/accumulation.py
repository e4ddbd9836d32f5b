"""The `forward_backward` calls since a network's last step, and how they add up to its gradient."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from rollout.config import PolicyConfig
from rollout.training.batch_loss import LossSpec, PassResult, summed_metrics
from rollout.training.sequences import TokenSequence, by_episode


@dataclass
class Call:
    sequences: list[TokenSequence]
    spec: LossSpec
    own_metrics: Mapping[str, float] = field(default_factory=dict)
    own_loss: float | None = None
    """Both are a custom function's."""
    result: PassResult | None = None
    """None unless the trainers hold its gradient."""


RunPasses = Callable[[Call, list[float], bool], PassResult]
"""Makes a call's passes with a scale for each sequence, and with gradients or without."""


class Accumulation:
    """A mean's divisor is known only at the step, which rescales the gradient to fit.

    So the trainers can hold means or sums, and not both. The calls are kept, and those that they do not
    hold are made at the step. So are those whose gradient was dropped for the engine, or after a failure.
    """

    def __init__(self, config: PolicyConfig, run: RunPasses) -> None:
        self.calls: list[Call] = []
        self._average = config.algorithm.average
        self._max_tokens = config.sampling.max_tokens or 1
        self._run = run
        self._held_divisor: float | None = None
        """What the held means were divided by, or 0 if sums are held."""

    def add(self, call: Call) -> PassResult:
        count = self._count(call)
        is_mixed = count > 0 and any(each.weights is not None for each in call.sequences)
        if self._held_divisor is None and not is_mixed:
            self._held_divisor = count
        fits = not is_mixed and bool(count) == bool(self._held_divisor)
        result = self._run(call, self._scales(call, self._held_divisor or 1, 1), fits)
        call.result = result if fits else None
        self.calls.append(call)
        return result

    def complete(self, learns: bool = True) -> float:
        """Makes the calls that are not held. Returns what the gradient must then be multiplied by."""
        total = sum(map(self._count, self.calls))
        gradient_scale = self._held_divisor / total if self._held_divisor else 1.0
        for call in self.calls:
            if call.result is None:
                scales = self._scales(call, total * gradient_scale, 1 / gradient_scale)
                call.result = self._run(call, scales, learns)
        return gradient_scale

    def forget_gradients(self) -> None:
        self._held_divisor = None
        for call in self.calls:
            call.result = None

    def metrics(self, gradient_scale: float) -> dict[str, float]:
        """After `complete`. Names without a slash belong to the network."""
        own: defaultdict[str, list[float]] = defaultdict(list)
        loss = tokens = 0.0
        for call in self.calls:
            assert call.result is not None
            loss += call.result.loss * gradient_scale if call.own_loss is None else call.own_loss
            tokens += _target_count(call.sequences)
            for name, value in call.own_metrics.items():
                own[name].append(value)
        sums = summed_metrics(call.result for call in self.calls if call.result)
        means = {name: total / count for name, (total, count) in sums.items()}
        means |= {name: fmean(own[name]) for name in own}
        return means | {"loss": loss, "tokens": tokens}

    def _count(self, call: Call) -> float:
        """What it adds to the divisor."""
        averaged = [each for each in call.sequences if each.weights is None]
        if self._average == "tokens":
            return _target_count(averaged)
        return sum(averaged[episode[0]].multiplicity for episode in by_episode(averaged))

    def _scales(self, call: Call, divisor: float, sum_scale: float) -> list[float]:
        def of_mean(length: int) -> float:
            return 1 / (divisor * {"samples": length, "max_tokens": self._max_tokens}.get(self._average, 1))

        sequences, scales = call.sequences, [sum_scale] * len(call.sequences)
        averaged = (place for place, each in enumerate(sequences) if each.weights is None)
        for episode in by_episode(sequences, averaged):
            scale = of_mean(sum(sequences[place].target_count for place in episode))
            for place in episode:
                scales[place] = scale
        return [scale * each.multiplicity for scale, each in zip(scales, sequences, strict=True)]


def _target_count(sequences: list[TokenSequence]) -> float:
    return sum(each.target_count * each.multiplicity for each in sequences)
