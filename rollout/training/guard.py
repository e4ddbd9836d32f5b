"""The checks that stop a run before it trains on samples that its policy did not produce."""

import math
from dataclasses import dataclass

import torch

from rollout.errors import RolloutError

# Sound runs stay under a fifth of these. Junk is off by more than 1.
DEFAULT_GAP_LIMITS = {torch.float32: 0.01, torch.float16: 0.15, torch.bfloat16: 0.15}
FP8_GAP_LIMIT = 0.3  # SmolLM2 measures 0.12 with FP8 weights and KV
SAMPLE_LIMIT_FACTOR = 10
FEWEST_SAMPLE_TOKENS = 4  # a shorter sample is judged as if this long, since single tokens are noisy


def require_no_gap(largest: float) -> None:
    if largest != 0:
        raise RolloutError(
            f"With exact=true the rollout's log-probs must equal the trainer's, and they differ by up to "
            f"{largest:.3g}, so the batch was not trained on. Run `rollout doctor`, and check that every "
            "worker has the same kind of GPU and the same packages."
        )


@dataclass(frozen=True)
class LogprobGap:
    """Absolute differences between the rollout's and the trainer's log-probs, over all ranks."""

    mean: float
    first_token_mean: float
    worst_sample_mean: float

    def require_within(self, limit: float) -> None:
        sample_limit = SAMPLE_LIMIT_FACTOR * limit
        if self.mean <= limit and self.worst_sample_mean <= sample_limit:  # false for NaN
            return
        if not math.isfinite(self.mean):
            raise RolloutError(
                "The trainer's log-probs are not finite although the rollout's are, so the batch was not "
                "trained on. The trainer's activations overflow: set model.dtype=bfloat16 if it is float16."
            )
        if self.mean <= limit:
            cause = "Only a few samples are off, which points to a damaged KV page or a mixed-up sample."
        elif self.first_token_mean <= limit:
            cause = (
                "First tokens agree and later ones do not, which points to decode attention or the KV cache."
            )
        else:
            cause = (
                "They differ from the first token on, which points to stale weights or a stale prefix cache, "
                "or to a temperature or model setting that the two do not share."
            )
        raise RolloutError(
            f"The rollout's log-probs differ from the trainer's by {self.mean:.3g} on average "
            f"(limit {limit:g}) and by {self.worst_sample_mean:.3g} in the worst sample "
            f"(limit {sample_limit:g}), so the batch was not trained on. {cause} "
            "Run `rollout doctor`. If the gap is expected, raise guard.logprob_gap."
        )
