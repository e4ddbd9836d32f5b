"""The built-in trainer, and PPO's critic, which is trained in the same way."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import torch

from rollout.config import PolicyConfig
from rollout.errors import RolloutError
from rollout.models.general.transformers_internals import stored_buffers
from rollout.training.batch_loss import BatchLoss
from rollout.training.building import load_frozen_base
from rollout.training.checkpoint import restore_adapter, restore_model, write_adapter, write_model
from rollout.training.failures import READ_ADVICE, GradientNotFinite, failing_together
from rollout.training.file_writer import FileWriter
from rollout.training.interface import Trainer
from rollout.training.lora import adapter_parameters
from rollout.training.memory_plan import bytes_of
from rollout.training.micro_batches import collate
from rollout.training.networks import Network, load_critic, load_language_model
from rollout.training.offload import HostCopy
from rollout.training.optimizer import Optimizer, has_whole_tensors
from rollout.training.routing import differing_fraction
from rollout.training.runner import Pass, Runner
from rollout.training.sequences import TokenSequence
from rollout.training.sharded_state import blocking_writer, load_shards, write_shards
from rollout.training.source_model import SourceModel
from rollout.training.tensor_files import local_part, read_into, whole, write_tensors
from rollout.weights.files import find_tokenizer
from rollout.weights.frozen_base import FrozenBase

PROBE_TOKENS = 32


class NetworkTrainer(Runner):
    name: str
    rate_setting: str
    """Both are for messages."""

    def __init__(
        self, network: Network, config: PolicyConfig, device: torch.device, owns_base: bool = True
    ) -> None:
        super().__init__(network, config, device, owns_base)
        self.optimizer = Optimizer(self._saved_module(), config.trainer, network.dtype, network.is_sharded)
        self._trained = HostCopy(self.optimizer.tensors(), device)
        self._trained_bytes = bytes_of(self.optimizer.tensors())
        self.state_bytes += self._trained_bytes
        self._committed_loss_scale = self.optimizer.loss_scale
        self._has_changed = False
        self._probe: list[TokenSequence] = []

    def forward_backward(self, sequences: list[TokenSequence], loss: BatchLoss) -> None:
        passes = self._passes(sequences, loss.needs_gradient, as_policy=True)
        if not self._has_room_for_clones:
            self.back_up()
        if loss.reads_whole_samples:
            self._preview(passes, loss)
        for places, batch, learns in passes:
            with self._one_pass(), torch.set_grad_enabled(learns):
                term = loss(places, *self.network(batch))
                if learns:
                    self.optimizer.accumulate(term)
        self._probe = [_start_of(sequence) for sequence in sequences[:1]]

    def optim_step(self, learning_rate: float, gradient_scale: float) -> dict[str, float] | None:
        is_first_update = not self._has_changed
        self._begin_change()
        try:
            metrics = self.optimizer.step(learning_rate, gradient_scale)
        except FloatingPointError:
            raise self._overflow(is_first_update) from None
        if metrics is None:
            self._has_changed = not is_first_update
            return None
        if self.network.replays:
            metrics["mismatch/routing_fraction"] = differing_fraction(self._replays, self.ranks)
        self.network.forget_copies()
        self.zero_grad()
        self._require_sound_weights()
        return metrics

    def zero_grad(self) -> None:
        self.optimizer.drop_gradients()
        self._replays.clear()

    def back_up(self) -> None:
        """Copies the state to the host, while the GPU goes on with other work."""
        self._trained.refresh()

    def lend_state(self, writer: FileWriter) -> None:
        """Between steps. The writer can then go on with the present state while training does."""
        assert not self._has_changed
        self._trained.lend(writer)

    @contextmanager
    def blocking_writer(self) -> Iterator[FileWriter]:
        """Nothing changes meanwhile, so a state that is on the host needs no copy."""
        with blocking_writer() as writer:
            shards = map(local_part, self.optimizer.tensors())
            writer.borrow((shard, shard) for shard in shards if shard.is_cpu)
            yield writer

    def make_room_for_passes(self) -> None:
        self._trained.free_device()

    def commit(self) -> None:
        self._trained.mark_stale()
        self._committed_loss_scale, self._has_changed = self.optimizer.loss_scale, False

    def rollback(self) -> None:
        if self._has_changed:
            self._trained.restore()
            self.network.forget_copies()
        self.optimizer.loss_scale, self._has_changed = self._committed_loss_scale, False
        self._trained.drop_clones()

    def offload(self) -> None:
        self._trained.offload()
        super().offload()

    def reload(self) -> None:
        self._trained.reload()
        super().reload()

    @property
    def _has_room_for_clones(self) -> bool:
        """Between the last pass and the commit, they take the place of the activations."""
        return self.room >= self._trained_bytes

    @torch.no_grad()
    def _preview(self, passes: list[Pass], loss: BatchLoss) -> None:
        """An episode may not fit in one micro-batch, so each gives the loss its values beforehand."""
        needed = [each for each in passes if loss.lacks_part_of_an_episode(each.places)]
        idle = int(self.ranks.max(len(needed))) - len(needed)
        for places, batch, _ in needed + [Pass([], collate([], self._device), False) for _ in range(idle)]:
            with self._one_pass():
                loss.preview(places, *self.network(batch))

    def _saved_module(self) -> torch.nn.Module:
        """Checkpoints name the optimizer's state from it."""
        return self.network.model

    def _begin_change(self) -> None:
        if self._has_room_for_clones:
            self._trained.clone_on_device()
        else:
            self._trained.refresh()
        self._trained.wait()
        self._has_changed = True

    @torch.no_grad()
    def _require_sound_weights(self) -> None:
        """Now, while the step can still be undone. At the next generation it would be too late."""
        with self._one_pass():
            outputs = self.network(collate(self._probe, self._device)).logprobs
        # Huge weights can overflow a layer's norm, which then gives zeros.
        if self.ranks.max(not (self.optimizer.weight_norm().isfinite() and outputs.isfinite().all())):
            raise RolloutError(self._divergence())

    def _divergence(self) -> str:
        other_dtype = ", or set model.dtype=bfloat16" if self.network.dtype == torch.float16 else ""
        return (
            f"An update made the {self.name}'s weights diverge, so the step was undone. "
            f"Lower {self.rate_setting}{other_dtype}."
        )

    def _overflow(self, is_first_update: bool) -> GradientNotFinite:
        if not is_first_update:
            return GradientNotFinite(self._divergence())
        summary = GradientNotFinite.summary(self.name)
        if self.network.dtype == torch.float16:
            return GradientNotFinite(
                f"{summary} It overflows float16 at any loss scale. Set model.dtype=bfloat16."
            )
        return GradientNotFinite(
            f"{summary} If the advantages and weights are in range, earlier steps have made the model "
            f"unstable. Go back to an earlier checkpoint, and lower {self.rate_setting}."
        )


class NativeTrainer(NetworkTrainer, Trainer):
    supports_exact = True
    supports_routing_replay = True
    supports_images = True
    supports_filters = True
    name, rate_setting = "policy", "trainer.learning_rate"

    def __init__(self, config: PolicyConfig, device: torch.device) -> None:
        base = load_frozen_base(config, device, shared=config.obstacle_to_sharing is None)
        super().__init__(load_language_model(config, device, trainable=True, base=base), config, device)
        with failing_together(READ_ADVICE):
            folder, adapter = Path(config.model.path), find_tokenizer(config.lora.path)
            self._source = SourceModel(folder, self.network.model, adapter, merges=not config.lora.is_on)

    def logprobs(self, sequences: list[TokenSequence]) -> list[torch.Tensor]:
        return self.score(sequences, as_policy=True)

    def notes(self) -> list[str]:
        return [f"The trainer runs on {self.network.layers_description}"]

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        model = self.network.model
        tensors = adapter_parameters(model)
        if not self.network.adapter:
            tensors = chain(model.named_parameters(), stored_buffers(model).items())
        if self._config.model.load_format == "dummy":  # no engine could read it
            tensors = chain(tensors, self.network.frozen_tower.items())
        return ((name, whole(tensor)) for name, tensor in tensors)

    def save_weights(self, folder: Path) -> None:
        with self.blocking_writer() as writer:
            self.write(writer, folder, weights_only=True)

    def save(self, folder: Path) -> None:
        with self.blocking_writer() as writer:
            self.write(writer, folder, weights_only=False)

    def write(self, writer: FileWriter, folder: Path, weights_only: bool) -> None:
        network = self.network
        if network.adapter:
            write_adapter(
                writer, folder, network.model, network.adapter.spec, self._source, self._config, network.dtype
            )
        else:
            write_model(writer, folder, network.model, self._source)
        if not weights_only:
            self.optimizer.write(writer, folder / "optimizer")

    def load(self, folder: Path) -> None:
        if not (folder / "optimizer").is_dir():
            raise RolloutError(
                f"{folder} holds no optimizer state. To start from its weights, give it as the model."
            )
        self._begin_change()
        self.network.forget_copies()
        if adapter := self.network.adapter:
            restore_adapter(folder, self.network.model, adapter.spec, self._source, self._config)
        else:
            restore_model(folder, self.network.model)
        self.optimizer.load(folder / "optimizer")


class CriticTrainer(NetworkTrainer):
    """Its network gives each target's value, where a policy's gives its log-prob."""

    name = "critic"

    def __init__(self, config: PolicyConfig, device: torch.device, policys_base: FrozenBase | None) -> None:
        base = None if config.critic.path else policys_base or load_frozen_base(config, device, shared=False)
        super().__init__(load_critic(config, device, base), config, device, owns_base=policys_base is None)
        has_own_rate = config.algorithm.critic_learning_rate is not None
        self.rate_setting = "algorithm.critic_learning_rate" if has_own_rate else "trainer.learning_rate"

    def _saved_module(self) -> torch.nn.Module:
        return self.network

    def write(self, writer: FileWriter, folder: Path) -> None:
        parameters = self.optimizer.parameters
        if self.network.is_sharded:
            write_shards(writer, folder, parameters)
        else:
            write_tensors(writer, folder / "weights.safetensors", parameters.items(), parameters)
        self.optimizer.write(writer, folder / "optimizer")

    def load(self, folder: Path) -> None:
        self._begin_change()
        self.network.forget_copies()
        if has_whole_tensors(folder / "optimizer"):
            read_into(folder / "weights.safetensors", self.optimizer.parameters)
        else:
            load_shards(folder, self.optimizer.parameters)
        self.optimizer.load(folder / "optimizer")


def _start_of(sequence: TokenSequence) -> TokenSequence:
    """The start of its prompt and a token after it: enough to see that a network still works."""
    prompt = sequence.prompt_ids[:PROBE_TOKENS].tolist()
    return TokenSequence([*prompt, prompt[0]], [False] * len(prompt) + [True])
