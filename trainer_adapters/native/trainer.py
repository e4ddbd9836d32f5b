"""The built-in GRPO trainer."""

import copy
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from rollout.config import TrainConfig
from rollout.engine.sizing import choose_dtype
from rollout.errors import RolloutError
from rollout.trainer import ScoredGroup
from rollout.weights.files import SINGLE_FILE, find_model
from trainer_adapters.native.grpo import token_losses
from trainer_adapters.native.micro_batches import MicroBatch, collate, pack, trajectories_of
from trainer_adapters.native.offload import Offloader
from trainer_adapters.native.policy import Policy, load_policy

COPIED_FILES = (
    "generation_config.json",
    "*token*",
    "*.jinja",
    "chat_template.json",
    "vocab.json",
    "merges.txt",
)
# float16 flushes small gradients to zero, so its loss is scaled up for the backward pass.
FLOAT16_LOSS_SCALE = 256.0


class NativeTrainer:
    def __init__(self, config: TrainConfig, device: torch.device) -> None:
        self._config = config
        self._device = device
        self._ranks = dist.get_world_size()
        is_float16 = choose_dtype(config.model.dtype, device.type) == torch.float16
        self._loss_scale = FLOAT16_LOSS_SCALE if is_float16 else 1.0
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
        grad_norms = [self._update(batches, per_token) for batches in updates]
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
            with torch.no_grad():
                whole = parameter.to_local() if self._ranks == 1 else parameter.full_tensor()
            yield name, whole

    def offload(self) -> None:
        if self._config.trainer.offload:
            state = [value for each in self._optimizer.state.values() for value in each.values()]
            reference = list(self._reference.parameters()) if self._reference is not None else []
            self._offloader.offload([*self._parameters, *state, *reference])

    def reload(self) -> None:
        self._offloader.reload()

    def save(self, folder: Path) -> None:
        is_writer = dist.get_rank() == 0
        # Every rank takes part in gathering each tensor.
        tensors = {name: tensor.detach().cpu() for name, tensor in self.named_weights() if is_writer}
        if not is_writer:
            return
        save_file(tensors, folder / SINGLE_FILE, metadata={"format": "pt"})
        model_config = copy.deepcopy(self._policy.model.config)
        model_config.dtype = torch.float32
        model_config.architectures = [type(self._policy.model).__name__]
        model_config.save_pretrained(folder)
        for path in {
            path for pattern in COPIED_FILES for path in self._source.glob(pattern) if path.is_file()
        }:
            shutil.copyfile(path, folder / path.name)

    def _micro_batches(self, groups: list[ScoredGroup]) -> list[MicroBatch]:
        packs = pack(trajectories_of(groups), self._config.trainer.micro_batch_tokens)
        # FSDP communicates in every pass, so all ranks must make the same number.
        most = int(self._over_ranks(len(packs), dist.ReduceOp.MAX))
        return [collate(each, self._device) for each in packs + [[]] * (most - len(packs))]

    def _update(self, batches: list[MicroBatch], per_token: defaultdict[str, list[torch.Tensor]]) -> float:
        """One optimizer step on the mean loss over every rank's tokens. Returns the gradient's norm."""
        if not batches:
            return 0.0
        tokens = self._over_ranks(sum(len(batch.targets) for batch in batches))
        for batch in batches:
            logprobs = _logprobs(self._policy, batch)
            losses, diagnostics = token_losses(
                self._config.algorithm,
                logprobs,
                old=logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs,
                rollout=batch.rollout_logprobs,
                reference=batch.reference_logprobs,
                advantages=batch.advantages,
            )
            # FSDP averages gradients over ranks, where a sum is wanted.
            (losses.sum() * (self._loss_scale * self._ranks / tokens)).backward()
            for name, values in diagnostics.items():
                per_token[name].append(values)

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
