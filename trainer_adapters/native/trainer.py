"""The built-in GRPO trainer."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from rollout.config import TrainConfig
from rollout.engine.sizing import choose_dtype
from rollout.errors import RolloutError
from rollout.guard import DEFAULT_GAP_LIMITS, FEWEST_SAMPLE_TOKENS, LogprobGap
from rollout.trainer import ScoredGroup
from rollout.weights.files import find_model
from trainer_adapters.native.checkpoint import load_state, save_state, whole
from trainer_adapters.native.grpo import token_losses
from trainer_adapters.native.micro_batches import MicroBatch, collate, pack, trajectories_of
from trainer_adapters.native.offload import Offloader
from trainer_adapters.native.policy import Policy, load_policy

# float16 flushes small gradients to zero, so its loss is scaled up for the backward pass.
FLOAT16_LOSS_SCALE = 256.0


class NativeTrainer:
    def __init__(self, config: TrainConfig, device: torch.device) -> None:
        self._config = config
        self._device = device
        self._ranks = dist.get_world_size()
        dtype = choose_dtype(config.model.dtype, device.type)
        self._loss_scale = FLOAT16_LOSS_SCALE if dtype == torch.float16 else 1.0
        limit = config.guard.logprob_gap
        self._gap_limit = DEFAULT_GAP_LIMITS[dtype] if limit is None else limit
        self._source = find_model(config.model.path, weights=config.model.load_format != "dummy")
        mesh = init_device_mesh(device.type, (self._ranks,))
        self._policy = load_policy(self._source, config, mesh, trainable=True)
        has_kl = config.algorithm.kl_coef > 0
        self._reference = load_policy(self._source, config, mesh, trainable=False) if has_kl else None
        self._parameters = list(self._policy.parameters())
        self._optimizer = torch.optim.AdamW(
            self._parameters,
            lr=config.trainer.learning_rate,
            weight_decay=config.trainer.weight_decay,
            fused=True,
        )
        self._offloader = Offloader()
        self._release_cached_memory()

    def train(self, groups: list[ScoredGroup]) -> dict[str, float]:
        count = self._config.algorithm.updates_per_step
        updates = [self._micro_batches(groups[index::count]) for index in range(count)]
        with torch.no_grad():
            for index, batches in enumerate(updates):
                for batch in batches:
                    if index > 0:  # the first update's own forward pass still sees the old weights
                        batch.old_logprobs = _logprobs(self._policy, batch)
                    if self._reference is not None:
                        batch.reference_logprobs = _logprobs(self._reference, batch)

        per_token: defaultdict[str, list[torch.Tensor]] = defaultdict(list)
        grad_norms = []
        try:
            for index, batches in enumerate(updates):
                self._accumulate_gradients(batches, per_token)
                if index == 0:  # every old log-prob is now known, and no weight has moved
                    self._logprob_gap([batch for each in updates for batch in each]).require_within(
                        self._gap_limit
                    )
                grad_norms.append(self._apply_gradients() if batches else 0.0)
        finally:
            self._optimizer.zero_grad()
        tokens = self._over_ranks(sum(len(batch.targets) for batches in updates for batch in batches))
        values = {name: torch.cat(parts).float() for name, parts in per_token.items()}
        metrics = {name: self._over_ranks(each.sum().item()) / tokens for name, each in values.items()}
        gaps = values["mismatch/logprob_abs_mean"]
        largest_gap = self._over_ranks(gaps.max().item() if len(gaps) else 0.0, dist.ReduceOp.MAX)
        self._release_cached_memory()
        extras = {
            "mismatch/logprob_abs_max": largest_gap,
            "train/grad_norm": max(grad_norms),
            "train/tokens": tokens,
        }
        return metrics | extras

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in self._policy.model.named_parameters():
            yield name, whole(parameter)

    def offload(self) -> None:
        if self._config.trainer.offload:
            state = [value for each in self._optimizer.state.values() for value in each.values()]
            reference = list(self._reference.parameters()) if self._reference is not None else []
            self._offloader.offload([*self._parameters, *state, *reference])

    def reload(self) -> None:
        self._offloader.reload()

    def save(self, folder: Path) -> None:
        save_state(folder, self._policy.model, self._optimizer, self._source)

    def load(self, folder: Path) -> None:
        load_state(folder, self._policy.model, self._optimizer)
        self._release_cached_memory()

    def _micro_batches(self, groups: list[ScoredGroup]) -> list[MicroBatch]:
        packs = pack(trajectories_of(groups), self._config.trainer.micro_batch_tokens)
        # FSDP communicates in every pass, so all ranks must make the same number.
        most = int(self._over_ranks(len(packs), dist.ReduceOp.MAX))
        return [collate(each, self._device) for each in packs + [[]] * (most - len(packs))]

    def _accumulate_gradients(
        self, batches: list[MicroBatch], per_token: defaultdict[str, list[torch.Tensor]]
    ) -> None:
        """Of the mean loss over every rank's tokens."""
        tokens = self._over_ranks(sum(len(batch.targets) for batch in batches))
        for batch in batches:
            logprobs = _logprobs(self._policy, batch)
            if batch.old_logprobs is None:
                batch.old_logprobs = logprobs.detach()
            losses, diagnostics = token_losses(
                self._config.algorithm,
                logprobs,
                old=batch.old_logprobs,
                rollout=batch.rollout_logprobs,
                reference=batch.reference_logprobs,
                advantages=batch.advantages,
            )
            # FSDP averages gradients over ranks, where a sum is wanted.
            (losses.sum() * (self._loss_scale * self._ranks / tokens)).backward()
            for name, values in diagnostics.items():
                per_token[name].append(values)

    def _logprob_gap(self, batches: list[MicroBatch]) -> LogprobGap:
        samples = [gaps for batch in batches for gaps in batch.logprob_gaps()]
        totals = [float(gaps.sum()) for gaps in samples]
        worst = max(
            (
                total / max(len(gaps), FEWEST_SAMPLE_TOKENS)
                for total, gaps in zip(totals, samples, strict=True)
            ),
            default=0.0,
        )
        return LogprobGap(
            mean=self._over_ranks(sum(totals)) / self._over_ranks(sum(map(len, samples))),
            first_token_mean=self._over_ranks(sum(float(gaps[0]) for gaps in samples))
            / self._over_ranks(len(samples)),
            worst_sample_mean=self._over_ranks(worst, dist.ReduceOp.MAX),
        )

    def _apply_gradients(self) -> float:
        """Returns their norm."""
        if self._loss_scale != 1:
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad.div_(self._loss_scale)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._config.trainer.max_grad_norm)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        if not norm.isfinite():
            raise RolloutError(
                "The gradient is not finite, so the update was not applied. "
                "Lower trainer.learning_rate, or use bfloat16 in place of float16."
            )
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm.item()

    def _over_ranks(self, value: float, operation: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> float:
        tensor = torch.tensor(value, dtype=torch.float64, device=self._device)
        dist.all_reduce(tensor, operation)
        return tensor.item()

    def _release_cached_memory(self) -> None:
        """The engine is another process, and cannot reclaim what this one's allocator holds."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()


def _logprobs(policy: Policy, batch: MicroBatch) -> torch.Tensor:
    return policy(batch.input_ids, batch.predicting, batch.targets)
