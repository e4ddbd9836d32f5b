"""One optimizer step's micro-batches, and the metrics that a step's updates leave."""

from collections import defaultdict
from collections.abc import Callable

import torch

from rollout.config import AlgorithmConfig, TrainConfig
from rollout.episodes.trajectory import Trajectory
from rollout.training.algorithm.objective import token_weights
from rollout.training.memory_plan import MemoryPlan
from rollout.training.micro_batches import MicroBatch, collate
from rollout.training.optimizer import GradientNotFinite, Optimizer
from rollout.training.ranks import Ranks

Diagnostics = dict[str, torch.Tensor]
LossFunction = Callable[[MicroBatch], tuple[torch.Tensor, Diagnostics]]


class Update:
    def __init__(
        self,
        trajectories: list[Trajectory],
        weight_version: int,
        config: TrainConfig,
        plan: MemoryPlan,
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        learning, idle = _split_by_effect(trajectories, config.algorithm)
        packs = plan.pack(learning)
        # FSDP communicates in every pass, so all ranks must make the same number of each kind.
        # One always has a gradient, if only of zeros, as the optimizer's momentum moves on.
        backward_passes = max(1, int(ranks.max(len(packs))))
        packs += plan.pack(idle)
        packs += [[]] * (int(ranks.max(len(packs))) - len(packs))
        self.batches = [collate(members, weight_version, device) for members in packs]
        for number, batch in enumerate(self.batches):
            batch.learns = number < backward_passes
            plan.settle(batch)
        tokens = ranks.sum(sum(len(batch.targets) for batch in self.batches))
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


def _split_by_effect(
    trajectories: list[Trajectory], config: AlgorithmConfig
) -> tuple[list[Trajectory], list[Trajectory]]:
    """Those that move the weights, and those that need only a forward pass, for the guard and the metrics."""
    has_other_terms = config.kl_coef or config.entropy_coef or config.teacher_coef
    if has_other_terms or config.has_critic or config.has_own_loss:
        return trajectories, []
    learning = [trajectory for trajectory in trajectories if trajectory.advantage != 0]
    return learning, [trajectory for trajectory in trajectories if trajectory.advantage == 0]


class UpdateOverflowed(Exception):
    def __init__(self, name: str, is_first: bool) -> None:
        super().__init__(name, is_first)
        self.network = "critic" if name == "critic" else "policy"
        self.is_first = is_first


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
    for update in updates:
        norm = None
        while norm is None:  # an update that overflows float16 is made again, so no sample is lost
            try:
                results = _accumulate(update, losses_of, optimizer, ranks)
                if not norms:
                    before_first_step()
                norm = optimizer.step()
            except GradientNotFinite:
                raise UpdateOverflowed(name, is_first=not norms) from None
            finally:
                optimizer.drop_gradients()
        norms.append(norm)
        for term, diagnostics in results:
            terms.append(term)
            for key, values in diagnostics.items():
                per_token[key].append(values)
    metrics = ranks.means(per_token)
    metrics[f"{name}/loss"] = ranks.sum(torch.stack(terms).sum().item()) / len(updates)
    metrics[f"{name}/grad_norm"] = max(norms)
    metrics[f"{name}/learning_rate"] = optimizer.learning_rate
    if optimizer.loss_scale:
        metrics[f"{name}/loss_scale"] = optimizer.loss_scale.value
    return metrics


def _accumulate(
    update: Update, losses_of: LossFunction, optimizer: Optimizer, ranks: Ranks
) -> list[tuple[torch.Tensor, Diagnostics]]:
    """Returns each micro-batch's term of the loss, and its diagnostics."""
    results = []
    for batch, weights in zip(update.batches, update.weights, strict=True):
        ranks.check_for_stop()
        with torch.set_grad_enabled(batch.learns):
            losses, diagnostics = losses_of(batch)
            term = (losses * weights).sum()
        if batch.learns:
            optimizer.accumulate(term)
        results.append((term.detach(), diagnostics))
    return results
