"""Routing replay: each token goes to the experts that the engine chose, with the policy's own weights."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F

from rollout.errors import RolloutError
from rollout.ops.backend import stage
from rollout.training.ranks import Ranks
from rollout.training.sequences import TokenSequence


@dataclass
class Replay:
    """A micro-batch's experts."""

    experts: torch.Tensor
    """[expert layers, the row's tokens, chosen]. On the host, as a whole step's are large."""
    differing: dict[int, torch.Tensor] = field(default_factory=dict)
    """By layer: how many of them its router would not have chosen, in the first pass."""

    @classmethod
    def of(cls, pieces: list[np.ndarray], device: torch.device) -> Self:
        """From the sequences' arrays, in the order of the row."""
        by_token = np.concatenate(pieces, dtype=np.int16, casting="unsafe")  # their range has been checked
        return cls(stage(np.ascontiguousarray(by_token.swapaxes(0, 1)), device))


def routers_of(model: torch.nn.Module) -> list[Any]:
    """In the order of their layers."""
    return [module for module in model.modules() if type(module).__name__.endswith("TopKRouter")]


def route_as_recorded(
    router: Any, hidden: torch.Tensor, replay: Replay, number: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """As transformers' routers answer: all logits, the chosen experts' weights, and those experts."""
    logits = F.linear(hidden.reshape(-1, hidden.shape[-1]), router.weight, getattr(router, "bias", None))
    chosen = replay.experts[number].to(logits.device, non_blocking=True).long()
    if number not in replay.differing:
        scores = logits.detach()
        # By score, so that an expert which ties with the router's last choice does not count.
        lowest = scores.topk(router.top_k).values[:, -1:]
        replay.differing[number] = (scores.gather(1, chosen) < lowest).sum()
    if getattr(router, "norm_topk_prob", True):
        weights = logits.gather(1, chosen).softmax(-1, dtype=torch.float32)
    else:
        weights = logits.softmax(-1, dtype=torch.float32).gather(1, chosen)
    return logits, weights.to(logits.dtype), chosen


def differing_fraction(replays: list[Replay], ranks: Ranks) -> float:
    """Of all ranks' recorded choices, those that the trainer's own routers would not have made."""
    differing = sum(int(torch.stack([*replay.differing.values()]).sum()) for replay in replays)
    choices = sum(replay.experts.numel() for replay in replays)
    return ranks.sum(differing) / max(1, ranks.sum(choices))


def require_experts(sequence: TokenSequence, routers: list[Any]) -> None:
    experts, count = sequence.experts, routers[0].num_experts
    sample = f"A sample of {sequence.origin}" if sequence.origin else "A sample"
    if experts is None and sequence.logprobs is None:  # no engine drew it
        return
    if experts is None:
        raise RolloutError(
            f"{sample} has no record of its experts, which trainer.routing_replay needs. "
            "Have the engine record them, or set trainer.routing_replay=false."
        )
    shape = len(sequence.token_ids) - 1, len(routers), routers[0].top_k
    if experts.shape != shape or experts.dtype.kind not in "iu":
        raise RolloutError(
            f"{sample} has experts of {experts.dtype} {list(experts.shape)}. trainer.routing_replay needs "
            f"integers {list(shape)}: every token but the last, the layers with experts, and those chosen."
        )
    if experts.min() < 0 or experts.max() >= count:
        raise RolloutError(
            f"{sample} names experts from {experts.min()} to {experts.max()}, and the model's are numbered "
            f"from 0 to {count - 1}. They were not recorded with this model."
        )
    ordered = np.sort(experts)
    if (repeats := ordered[..., 1:] == ordered[..., :-1]).any():
        raise RolloutError(
            f"{sample} names the same expert twice for token {np.argwhere(repeats)[0, 0]}, which no router "
            "does. That token's experts were not recorded."
        )
