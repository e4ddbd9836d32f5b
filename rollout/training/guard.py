"""The check that stops a run before it trains on samples that its policy did not produce."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollout.config import PolicyConfig
from rollout.errors import RolloutError
from rollout.models.registry import quantization_of
from rollout.training.sequences import TokenSequence

# Sound runs stay under a fifth of these. Junk is off by more than 1.
DEFAULT_GAP_LIMITS = {torch.float32: 0.01, torch.float16: 0.15, torch.bfloat16: 0.15}
FP8_GAP_LIMIT = 0.3  # SmolLM2 measures 0.12 with FP8 weights and KV
SAMPLE_LIMIT_FACTOR = 10
FEWEST_SAMPLE_TOKENS = 4  # a shorter sample is judged as if this long, since single tokens are noisy


def gap_limit(config: PolicyConfig, model_config: Any, dtype: torch.dtype) -> float:
    if config.guard.logprob_gap is not None:
        return config.guard.logprob_gap
    uses_fp8 = "fp8" in (
        quantization_of(model_config, config.engine.quantization),
        config.engine.kv_cache_dtype,
    )
    return FP8_GAP_LIMIT if uses_fp8 else DEFAULT_GAP_LIMITS[dtype]


class LogprobGap:
    """Absolute differences between the sampler's log-probs and the trainer's."""

    def __init__(self) -> None:
        self._fresh: list[np.ndarray] = []
        self._stale: list[np.ndarray] = []
        self._oldest = 0
        self._stale_count = self._count = 0.0

    def add(self, sequences: Sequence[TokenSequence], logprobs: Sequence[np.ndarray], version: int) -> None:
        """Only tokens of the present weights can agree. Older ones are what the loss corrects for."""
        for sequence, own in zip(sequences, logprobs, strict=True):
            if sequence.logprobs is None or sequence.weight_versions is None or not len(own):
                continue
            gaps, is_stale = np.abs(own - sequence.logprobs), sequence.weight_versions < version
            self._count += len(gaps) * sequence.multiplicity
            if is_stale.any():
                self._stale_count += int(is_stale.sum()) * sequence.multiplicity
                self._oldest = max(self._oldest, version - int(sequence.weight_versions.min()))
                self._stale.append(gaps[is_stale])
                gaps = gaps[~is_stale]
            if len(gaps):
                self._fresh.append(gaps)

    def require_within(self, limit: float, exact: bool) -> dict[str, float]:
        """Returns metrics. Those of tokens that there were none of are left out, as 0 would mislead."""
        metrics = {}
        if self._fresh:
            gaps = np.concatenate(self._fresh, dtype=np.float64)
            mean, largest = float(gaps.mean()), float(gaps.max())
            self._judge(mean, largest, limit, exact)
            metrics = {"mismatch/logprob_abs_mean": mean, "mismatch/logprob_abs_max": largest}
        if self._stale:
            gaps = np.concatenate(self._stale, dtype=np.float64)
            metrics["partial/stale_fraction"] = self._stale_count / self._count
            metrics["partial/staleness_max"] = self._oldest
            metrics["partial/stale_logprob_abs_mean"] = float(gaps.mean())
        return metrics

    def _judge(self, mean: float, largest: float, limit: float, exact: bool) -> None:
        if not math.isfinite(mean):
            raise RolloutError(
                "The trainer's log-probs are not finite although the rollout's are, so the batch was not "
                "trained on. The trainer's activations overflow: set model.dtype=bfloat16 if it is float16."
            )
        if exact and largest != 0:
            raise RolloutError(
                f"With exact=true the rollout's log-probs must equal the trainer's, and they differ by up to "
                f"{largest:.3g}, so the batch was not trained on. Run `rollout doctor`, and check that every "
                "worker has the same kind of GPU and the same packages."
            )
        worst = max(float(gaps.sum()) / max(len(gaps), FEWEST_SAMPLE_TOKENS) for gaps in self._fresh)
        sample_limit = SAMPLE_LIMIT_FACTOR * limit
        if mean <= limit and worst <= sample_limit:
            return
        if mean <= limit:
            cause = "Only a few samples are off, which points to a damaged KV page or a mixed-up sample."
        elif np.mean([gaps[0] for gaps in self._fresh]) <= limit:
            cause = (
                "First tokens agree and later ones do not, which points to decode attention or the KV cache."
            )
        else:
            cause = (
                "They differ from the first token on, which points to stale weights or a stale prefix cache, "
                "or to a temperature or model setting that the two do not share."
            )
        raise RolloutError(
            f"The rollout's log-probs differ from the trainer's by {mean:.3g} on average "
            f"(limit {limit:g}) and by {worst:.3g} in the worst sample "
            f"(limit {sample_limit:g}), so the batch was not trained on. {cause} "
            "Run `rollout doctor`. If the gap is expected, raise guard.logprob_gap."
        )
