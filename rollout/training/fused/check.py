"""Compares the fused layers with transformers' own, on one random layer with the model's heads.

As the heads and the hidden size are the model's, most of what is compiled here is what training will run.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from rollout.models.general.transformers_internals import empty_model
from rollout.ops.self_check import KernelResult
from rollout.training.fused.backbone import FusedBackbone
from rollout.training.head import Head
from rollout.training.matrices import Matrices
from rollout.training.micro_batches import collate
from rollout.training.sequences import TokenSequence

SMALL_SIZES: dict[str, Any] = {
    "num_hidden_layers": 1,
    "intermediate_size": 256,
    "vocab_size": 512,
    "pad_token_id": None,
}
# Two samples share the prompt. They end inside a tile and past one.
PROMPT_TOKENS, SAMPLE_TOKENS = 70, (66, 5)
# Times the error of transformers' own layers in the same dtype. Sound kernels stay under 2.
TOLERANCE = 4
LEAST_ERROR = 1e-5


@torch.enable_grad()
def fused_results(
    config: Any, dtype: torch.dtype, device: torch.device, exact: bool
) -> Iterator[KernelResult]:
    """For the log-probs, and for each parameter's gradient. The truth is transformers' layers in fp32."""
    model, sequences = _random_model(config, dtype, device), _random_sequences()
    rounded = _on_plain_layers(model, sequences, dtype)
    expected = _on_plain_layers(model, sequences, torch.float32)
    found = _on_fused_layers(model, sequences, Matrices(dtype, are_masters=True, exact=exact))
    for name, truth in expected.items():
        ours, theirs = (
            float((each[name] - truth).abs().max() / truth.abs().max()) for each in (found, rounded)
        )
        yield KernelResult(name, ours, TOLERANCE * max(theirs, LEAST_ERROR))


def _random_model(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    small = copy.deepcopy(config)
    small.update(SMALL_SIZES)
    model, generator = empty_model(small, torch.float32), torch.Generator(device).manual_seed(0)
    for parameter in list(model.parameters()):
        values = torch.randn(parameter.shape, generator=generator, device=device)
        values = values * parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 1 + values / 4
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values.to(dtype).float()))
    return model.to(device)


def _random_sequences() -> list[TokenSequence]:
    generator = torch.Generator().manual_seed(0)
    prompt, *responses = (
        torch.randint(SMALL_SIZES["vocab_size"], [length], generator=generator).tolist()
        for length in (PROMPT_TOKENS, *SAMPLE_TOKENS)
    )
    return [TokenSequence(prompt + own, [False] * len(prompt) + [True] * len(own)) for own in responses]


def _on_plain_layers(
    model: Any, sequences: list[TokenSequence], dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    weights = {name: parameter.to(dtype) for name, parameter in model.named_parameters()}
    logprobs = []
    for sequence in sequences:
        ids = torch.tensor(sequence.token_ids, device=model.device)
        output = torch.func.functional_call(model, weights, ids[None, :-1], {"use_cache": False})
        all_logprobs = output.logits[0].float().log_softmax(-1).gather(1, ids[1:, None])
        logprobs.append(all_logprobs[PROMPT_TOKENS - 1 :, 0])
    return _with_gradients(model, torch.cat(logprobs))


def _on_fused_layers(
    model: Any, sequences: list[TokenSequence], matrices: Matrices
) -> dict[str, torch.Tensor]:
    batch = collate(sequences, model.device)
    hidden = FusedBackbone(model.model, matrices)(batch)
    logprobs, *_ = Head(model.lm_head, temperature=1.0, matrices=matrices, is_fused=True)(
        hidden, batch.targets
    )
    return _with_gradients(model, logprobs)


def _with_gradients(model: Any, logprobs: torch.Tensor) -> dict[str, torch.Tensor]:
    logprobs.sum().backward()
    gradients = {f"the gradient of {name}": parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad(set_to_none=True)
    return {"the log-probs": logprobs.detach()} | gradients
