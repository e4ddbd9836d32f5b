"""The built-in trainer, for GRPO, its variants and PPO."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh

from rollout.config import TrainConfig
from rollout.engine.exactness import obstacles_to_exact_mode, refuse_inexact
from rollout.engine.sizing import choose_dtype
from rollout.engine.text import TextCodec
from rollout.episodes.trajectory import Share
from rollout.errors import RolloutError
from rollout.models.general.transformers_internals import stored_buffers
from rollout.models.registry import is_quantised, read_config
from rollout.training.algorithm.hooks import Hook
from rollout.training.algorithm.inputs import LossInputs
from rollout.training.algorithm.objective import token_losses
from rollout.training.checkpoint import restore_policy, save_policy
from rollout.training.critic import CriticTrainer
from rollout.training.failures import READ_ADVICE, failing_together
from rollout.training.guard import (
    DEFAULT_GAP_LIMITS,
    FEWEST_SAMPLE_TOKENS,
    FP8_GAP_LIMIT,
    LogprobGap,
    require_no_gap,
)
from rollout.training.interface import ScoredGroup, require_replayable_routing, share_of
from rollout.training.lora import adapters_off, merged_weights
from rollout.training.memory_plan import MemoryPlan, PassCosts, bytes_of, room_for_passes
from rollout.training.micro_batches import MicroBatch, short_probe
from rollout.training.networks import Network, load_policy, reshard
from rollout.training.offload import HostCopy
from rollout.training.optimizer import Optimizer, scheduled_share
from rollout.training.overflow import diverged, explain_gradient
from rollout.training.ranks import Ranks
from rollout.training.routing import differing_share, require_experts, routers_of
from rollout.training.source_model import SourceModel
from rollout.training.teacher import Teacher
from rollout.training.updates import Diagnostics, Update, UpdateOverflowed, run_updates
from rollout.user_code import UserCode
from rollout.weights.files import find_model


class NativeTrainer:
    supports_exact = True
    supports_routing_replay = True

    def __init__(self, config: TrainConfig, device: torch.device) -> None:
        self._config = config
        self._device = device
        self._ranks = Ranks(device)
        self._dtype = dtype = choose_dtype(config.model.dtype, device.type)
        source = find_model(config.model.path, weights=config.model.load_format != "dummy")
        model_config, engine, limit = read_config(source), config.engine, config.guard.logprob_gap
        uses_fp8 = is_quantised(model_config, engine.quantization) or engine.kv_cache_dtype == "fp8"
        default_limit = FP8_GAP_LIMIT if uses_fp8 else DEFAULT_GAP_LIMITS[dtype]
        self._gap_limit = default_limit if limit is None else limit
        if config.exact:
            refuse_inexact(obstacles_to_exact_mode(model_config, dtype, device))
        if config.trainer.routing_replay:
            require_replayable_routing(model_config, engine.implementation)
        mesh = init_device_mesh(device.type, (self._ranks.count,))
        self._teacher, drawable_ids = None, None
        if config.teacher.path:  # first, so that it has left the device before the policy comes
            # The policy could lower its KL by moving mass to ids that only pad the head, and are never drawn.
            drawable_ids = TextCodec(source, model_config).vocab_limit
            self._teacher = Teacher(config, mesh, self._ranks, device, drawable_ids)
        load = partial(load_policy, source, config, mesh, drawable_ids=drawable_ids)
        self._policy = policy = load(trainable=True)
        with failing_together(READ_ADVICE):
            self._source = SourceModel(source, policy.model)
        self._costs = PassCosts(model_config, dtype, is_fused=policy.is_fused, is_sharded=policy.is_sharded)
        rate = config.trainer.peak_rate
        self._optimizer = Optimizer(policy.model, config.trainer, rate, dtype, policy.forget_copies)
        # With LoRA, the policy without its adapters is the reference.
        needs_copy = config.algorithm.has_reference and config.lora.rank == 0
        self._reference = load(trainable=False) if needs_copy else None
        self._critic = (
            CriticTrainer(source, config, mesh, self._ranks) if config.algorithm.has_critic else None
        )
        self._learners: dict[str, tuple[Network, Optimizer]] = {"policy": (self._policy, self._optimizer)}
        if self._critic:
            self._learners["critic"] = self._critic.network, self._critic.optimizer
        trained, frozen = [], list(self._reference.parameters()) if self._reference else []
        for network, optimizer in self._learners.values():
            trained += optimizer.tensors()
            frozen += [parameter for parameter in network.parameters() if not parameter.requires_grad]
        self._trained, self._frozen = HostCopy(trained, device), HostCopy(frozen, device)
        self._state_bytes = bytes_of([*trained, *frozen])
        self._plan_memory()  # it refuses a limit that is too low
        self._trained.reserve()
        if config.trainer.offload is not False and device.type == "cuda":
            self._frozen.reserve()
        self._release_cached_memory()

    def notes(self) -> list[str]:
        networks = {"trainer": self._policy} | ({"teacher": self._teacher.network} if self._teacher else {})
        return [f"The {name} runs on {network.layers_description}" for name, network in networks.items()]

    def watch_for_stop(self, should_stop: Callable[[], bool]) -> None:
        self._ranks.should_stop = should_stop

    def use_loss(self, code: UserCode) -> None:
        """As the driver read it, since this node may not have the file."""
        self._loss = Hook("loss", self._config.algorithm, code)

    @cached_property
    def _loss(self) -> Hook:
        return Hook("loss", self._config.algorithm)

    def train(self, groups: list[ScoredGroup]) -> dict[str, float]:
        return self.train_share(share_of(groups, self._config.algorithm))

    def train_share(self, share: Share) -> dict[str, float]:
        """If it raises, the weights and the optimizer are as they were before the call."""
        with self._all_or_nothing():
            try:
                metrics = self._take_step(share)
            except UpdateOverflowed as error:
                raise explain_gradient(
                    self._config,
                    self._dtype,
                    share,
                    self._ranks,
                    network=error.network,
                    is_first_update=error.is_first,
                ) from None
            except torch.OutOfMemoryError as error:
                raise RolloutError(
                    f"The trainer ran out of GPU memory ({str(error).partition(' GPU ')[0].rstrip('.')}). "
                    "Lower trainer.micro_batch_tokens or trainer.memory_gib, or set "
                    "trainer.gradient_checkpointing=true."
                ) from None
            self._require_sound_weights(share)
        self._release_cached_memory()
        return metrics

    @torch.no_grad()
    def measure_teacher_kl(self, share: Share) -> float:
        """For each token: the policy's from the teacher's, if the policy drew them."""
        assert self._teacher is not None
        batches = [batch for update in self._updates(share, replays=False) for batch in update.batches]
        self._teacher.score(batches)
        gaps = [self._policy(batch)[0] - batch.teacher_logprobs for batch in batches]
        self._policy.forget_copies()
        self._release_cached_memory()
        return self._ranks.mean(gaps)

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        model = self._policy.model
        return chain(merged_weights(model), stored_buffers(model).items())

    def offload(self) -> None:
        self._trained.refresh()  # if the trainer stays on the GPU, this overlaps with generation
        if self._config.trainer.offload is not False:
            self._trained.offload()
            self._frozen.offload()
            self._release_cached_memory()

    def reload(self) -> None:
        self._trained.reload()
        self._frozen.reload()

    def save_weights(self, folder: Path) -> None:
        save_policy(folder, self._policy.model, self._source)

    def save(self, folder: Path) -> None:
        self.save_weights(folder)
        self._optimizer.save(folder / "optimizer")
        if self._critic:
            self._critic.save(folder / "critic")

    def load(self, folder: Path) -> None:
        restore_policy(folder, self._policy.model, self._config)
        self._optimizer.load(folder / "optimizer")
        if self._critic:
            self._critic.load(folder / "critic")
        self._trained.mark_stale()
        self._release_cached_memory()

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        self._trained.refresh()
        loss_scales = {optimizer: optimizer.loss_scale for _, optimizer in self._learners.values()}
        try:
            yield
        except Exception:
            for network, optimizer in self._learners.values():
                reshard(network)
                optimizer.loss_scale = loss_scales[optimizer]
            self._trained.restore()
            raise
        finally:
            for network, _ in self._learners.values():
                network.forget_copies()
        self._trained.mark_stale()

    def _plan_memory(self) -> MemoryPlan:
        gradients = bytes_of(self._optimizer.parameters.values())  # of one network at a time
        rounded_copies = 0 if self._policy.is_sharded else len(self._learners) * gradients // 2
        config = self._config.trainer
        room = room_for_passes(config, self._device, self._state_bytes, gradients + rounded_copies)
        is_hybrid = self._teacher is not None and self._teacher.is_hybrid
        return MemoryPlan(config, self._costs, room, has_hybrid_teacher=is_hybrid)

    def _updates(self, share: Share, replays: bool) -> list[Update]:
        plan, minibatches = self._plan_memory(), share.minibatches
        if replays:
            routers = routers_of(self._policy)
            with failing_together():
                for trajectory in share.trajectories:
                    require_experts(trajectory, routers)
        else:
            minibatches = [[replace(sample, experts=None) for sample in samples] for samples in minibatches]
        updates = [
            Update(minibatch, share.weight_version, self._config, plan, self._ranks, self._device)
            for minibatch in minibatches
        ]
        return [update for update in updates if update.batches]

    def _take_step(self, share: Share) -> dict[str, float]:
        algorithm, ranks, replays = self._config.algorithm, self._ranks, self._config.trainer.routing_replay
        updates = self._updates(share, replays)
        batches = [batch for update in updates for batch in update.batches]
        steps_done = int(ranks.max(share.weight_version))  # a rank that `train` gave no groups has 0
        for _, optimizer in self._learners.values():
            optimizer.scale_rate(scheduled_share(self._config.trainer, steps_done, self._config.steps))
        if self._teacher:
            self._teacher.score(batches)
        with torch.no_grad():
            # The first update's own forward pass still sees the old weights.
            for batch in batches[len(updates[0].batches) :]:
                ranks.check_for_stop()
                logprobs, _, log_masses = self._policy(batch)
                batch.keep_as_old(logprobs, log_masses)
            if algorithm.has_reference:
                with adapters_off(self._policy):
                    for batch in batches:
                        ranks.check_for_stop()
                        freely_routed = replace(batch, replay=None)
                        batch.reference_logprobs, *_ = (self._reference or self._policy)(freely_routed)
        metrics = self._critic.set_advantages(batches) if self._critic else {}

        def check_gap() -> None:  # every old log-prob is then known, and no weight has moved
            metrics.update(self._require_agreement(batches))

        schedule = updates * algorithm.epochs_per_step
        metrics.update(run_updates("train", schedule, self._losses, self._optimizer, ranks, check_gap))
        if self._critic:
            metrics.update(self._critic.train(schedule))
        if replays:
            replayed = [batch.replay for batch in batches if batch.replay]
            metrics["mismatch/routing_fraction"] = differing_share(replayed, ranks)
        metrics["train/tokens"] = ranks.sum(sum(len(batch.targets) for batch in batches))
        return metrics

    @torch.no_grad()
    def _require_sound_weights(self, share: Share) -> None:
        """Now, while the step can still be undone. At the next generation it would be too late."""
        probe = short_probe(share.trajectories, self._device)
        outputs = {"policy": self._policy(probe)[0]}
        if self._critic:
            outputs["critic"] = self._critic.network(probe)
        for name, (_, optimizer) in self._learners.items():
            # Huge weights can overflow a layer's norm, which then gives zeros.
            if self._ranks.max(not (optimizer.weight_norm().isfinite() and outputs[name].isfinite().all())):
                raise diverged(self._config, self._dtype, name)

    def _losses(self, batch: MicroBatch) -> tuple[torch.Tensor, Diagnostics]:
        logprobs, entropies, log_masses = self._policy(batch)
        if batch.old_logprobs is None:
            batch.keep_as_old(logprobs, log_masses)
        assert batch.old_logprobs is not None
        inputs = LossInputs(
            logprobs=logprobs,
            entropies=entropies,
            old_logprobs=batch.old_logprobs,
            rollout_logprobs=batch.rollout_logprobs,
            reference_logprobs=batch.reference_logprobs,
            teacher_logprobs=batch.teacher_logprobs,
            advantages=batch.advantages,
            sample_lengths=batch.sample_lengths,
            step=batch.step,
            config=self._config.algorithm,
        )
        # Agreeing makes the host wait for the GPU, and only a user's loss can fail on one rank.
        with failing_together() if self._loss.code else nullcontext():
            # A rank without samples still makes its passes, to keep step with the others.
            return token_losses(self._loss, inputs) if batch.sample_lengths else (logprobs, {})

    def _require_agreement(self, batches: list[MicroBatch]) -> dict[str, float]:
        """Only tokens of the present weights can agree. Older ones are what the loss corrects for."""
        ranks, samples, stale = self._ranks, [], []
        for batch in batches:
            assert batch.old_logprobs is not None
            all_gaps = (batch.old_logprobs - batch.rollout_logprobs).abs()
            pairs = zip(batch.by_sample(all_gaps), batch.by_sample(batch.ages <= 0), strict=True)
            samples += [gaps[is_fresh] for gaps, is_fresh in pairs if is_fresh.any()]
            stale.append(all_gaps[batch.ages > 0])
        means = [float(gaps.sum()) / max(len(gaps), FEWEST_SAMPLE_TOKENS) for gaps in samples]
        gap = LogprobGap(
            mean=ranks.mean([torch.empty(0), *samples]),
            first_token_mean=ranks.mean([torch.empty(0), *(gaps[:1] for gaps in samples)]),
            worst_sample_mean=ranks.max(max(means, default=0.0)),
        )
        largest = ranks.max(max((float(gaps.max()) for gaps in samples), default=0.0))
        if self._config.exact and math.isfinite(gap.mean):
            require_no_gap(largest)
        gap.require_within(self._gap_limit)
        metrics = {"mismatch/logprob_abs_mean": gap.mean, "mismatch/logprob_abs_max": largest}
        if self._config.partial.extra_prompts:
            if not ranks.sum(len(samples)):  # nothing was compared, which a gap of 0 would hide
                metrics = {}
            ages = torch.cat([batch.ages for batch in batches])
            metrics |= {
                "partial/stale_fraction": ranks.mean([ages > 0]),
                "partial/staleness_max": ranks.max(max(ages.tolist(), default=0)),
                "partial/stale_logprob_abs_mean": ranks.mean(stale),
            }
        return metrics

    def _release_cached_memory(self) -> None:
        """The engine is another process, and cannot reclaim what this one's allocator holds."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
