"""A transformers model under FSDP2, seen as a function from tokens to their log-probs."""

from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from rollout.config import TrainConfig
from rollout.engine.sizing import choose_dtype
from rollout.models.registry import read_config
from rollout.weights.files import read_tensors, weight_files
from trainer_adapters.native.logprobs import TargetLogprobs


class Policy(torch.nn.Module):
    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature

    def forward(
        self, input_ids: torch.Tensor, predicting: torch.Tensor, targets: torch.Tensor
    ) -> torch.Tensor:
        hidden = self.model.model(input_ids=input_ids, use_cache=False).last_hidden_state
        head = self.model.lm_head.weight
        return TargetLogprobs.apply(hidden.flatten(0, 1)[predicting], head, targets, self.temperature)


def load_policy(folder: Path, config: TrainConfig, mesh: DeviceMesh, *, trainable: bool) -> Policy:
    """Trainable weights are fp32 masters; the arithmetic is in the engine's dtype either way."""
    compute_dtype = choose_dtype(config.model.dtype, mesh.device_type)
    # A config.json may name hub kernels as its attention, which would run downloaded code.
    options = {"dtype": torch.float32 if trainable else compute_dtype, "attn_implementation": "sdpa"}
    model_config = read_config(folder)
    model_config.attention_dropout = 0.0  # it would make the trainer's log-probs differ from the engine's
    disable_progress_bar()
    if config.model.load_format == "dummy":
        torch.manual_seed(config.seed)  # every rank, and the reference, must draw the same weights
        with torch.device(mesh.device_type):
            model = AutoModelForCausalLM.from_config(model_config, trust_remote_code=False, **options)
    else:
        # Given the folder, transformers would follow its pointers to pickles, adapters and code.
        weights = dict(read_tensors(weight_files(folder)))
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(model_config)]
        model = model_class.from_pretrained(None, config=model_config, state_dict=weights, **options)
    model.train(trainable).requires_grad_(trainable)
    if trainable and config.trainer.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    policy = Policy(model, config.sampling.temperature)
    # Casting inputs is left off: the layers' own are already in the compute dtype.
    precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # Resharding the root too means that between calls there are only the shards to offload.
    for module in (*model.model.layers, policy):
        fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
    return policy
