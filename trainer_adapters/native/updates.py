"""One optimizer step's micro-batches, and the metrics that a step's updates leave."""

from collections import defaultdict
from collections.abc import Callable

import torch

from rollout.config import TrainConfig
from rollout.trainer import ScoredGroup
from trainer_adapters.native.losses import Diagnostics, token_weights
from trainer_adapters.native.micro_batches import MicroBatch, collate, pack, trajectories_of
from trainer_adapters.native.optimizer import Optimizer
from trainer_adapters.native.ranks import Ranks

LossFunction = Callable[[MicroBatch], tuple[torch.Tensor, Diagnostics]]


class Update:
    def __init__(
        self,
        groups: list[ScoredGroup],
        config: TrainConfig,
        row_tokens: int,
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        trajectories = trajectories_of(groups, standardise=config.algorithm.advantage == "standardised")
        packs = pack(trajectories, row_tokens)
        # FSDP communicates in every pass, so all ranks must make the same number.
        packs += [[]] * (int(ranks.max(len(packs))) - len(packs))
        self.batches = [collate(each, device) for each in packs]
        tokens = ranks.sum(sum(len(each.ages) for each in trajectories))
        samples = ranks.sum(len(trajectories))
        self.weights = [
            token_weights(
                config.algorithm.average,
                batch.sample_lengths,
                all_tokens=tokens,
                all_samples=samples,
                max_tokens=config.sampling.max_tokens or 1,
            ).to(device)
            for batch in self.batches
        ]


def run_updates(
    name: str,
    updates: list[Update],
    losses_of: LossFunction,
    optimizer: Optimizer,
    ranks: Ranks,
    before_first_step: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    per_token: defaultdict[str, list[torch.Tensor]] = defaultdict(list)
    terms: list[torch.Tensor] = []
    norms: list[float] = []
    try:
        for update in updates:
            for batch, weights in zip(update.batches, update.weights, strict=True):
                losses, diagnostics = losses_of(batch)
                optimizer.accumulate(term := (losses * weights).sum())
                terms.append(term.detach())
                for key, values in diagnostics.items():
                    per_token[key].append(values)
            if not norms:
                before_first_step()
            norms.append(optimizer.step())
    finally:
        optimizer.drop_gradients()
    return {key: ranks.mean(parts) for key, parts in per_token.items()} | {
        f"{name}/loss": ranks.sum(torch.stack(terms).sum().item()) / len(updates),
        f"{name}/grad_norm": max(norms),
    }
