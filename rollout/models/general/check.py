"""Compares the general path with the plain model at the start, on the engine's own weights and device."""

from dataclasses import replace

import numpy as np
import torch

from rollout.errors import RolloutError
from rollout.models.general.model import GeneralModel
from rollout.models.interface import LayerCache, Step
from rollout.ops.backend import AttentionShape, Ops, upload
from rollout.ops.batches import PrefillBatch, PrefillChunk
from rollout.ops.reference import ReferenceAttention

LENGTH, SEQUENCES = 16, 4
# For the median token, of its logits' spread. Unrelated logits differ by 1.4, and GPT-2's in bf16 by 0.11.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.4}


def require_same_as_plain(model: GeneralModel, ops: Ops, device: torch.device, max_length: int) -> None:
    config, length = model.config, min(LENGTH, max_length)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(SEQUENCES, length))
    try:
        expected = _plain_logits(model, ops, upload(tokens, device))
        found = _our_logits(model, ops, tokens, device)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        raise RolloutError(
            f"The general path cannot run {config.model_type!r} in {model.dtype} on {device}: {error}"
        ) from error
    if not expected.isfinite().all():
        return  # the weights are at fault, which the sampler reports, and an update may mend
    errors = (found - expected).std(-1) / expected.std(-1).clamp(min=1e-6)
    by_step = torch.stack([errors[:, :-1].median(), errors[:, -1].median()])
    gap, limit = by_step.max().item(), TOLERANCES[model.dtype]
    if not gap <= limit:
        raise RolloutError(
            f"The general path will not run {config.model_type!r}, as its logits differ from the plain "
            f"model's by {gap:.2g} of their spread (limit {limit:.2g})."
        )


def _plain_logits(model: GeneralModel, ops: Ops, tokens: torch.Tensor) -> torch.Tensor:
    def in_fp32(hidden: torch.Tensor) -> torch.Tensor:
        return model.head_product(hidden.flatten(0, 1), ops).unflatten(0, tokens.shape)

    plain = model.plain_model()
    plain.get_submodule(model.analysis.head.module).forward = in_fp32
    return plain(input_ids=tokens, use_cache=False).logits.float()


def _our_logits(model: GeneralModel, ops: Ops, tokens: np.ndarray, device: torch.device) -> torch.Tensor:
    """The sequences share a row, and have a page each. Their last tokens come in a step of their own."""
    heads, length = model.heads, tokens.shape[1]
    shape = AttentionShape(*heads, length, model.dtype)
    size = len(model.attention_layers), 2, SEQUENCES, length, heads.kv, heads.size
    kv, logits = torch.zeros(size, dtype=model.dtype, device=device), []
    for start, end in ((0, length - 1), (length - 1, length)):
        chunks = [PrefillChunk(row[start:end], start, np.array([page])) for page, row in enumerate(tokens)]
        pages = upload(np.arange(SEQUENCES, dtype=np.int32).repeat(end - start), device)
        positions = upload(np.tile(np.arange(start, end, dtype=np.int32), SEQUENCES), device)
        caches = []
        for layer, own in zip(model.attention_layers, kv, strict=True):
            attention = ReferenceAttention(replace(shape, window=layer.window), device)
            caches.append(LayerCache(own, pages, attention.plan_prefill(PrefillBatch(chunks, []))))
        hidden = model(upload(tokens[:, start:end].flatten(), device), Step(ops, positions, caches, None))
        logits.append(model.logits(hidden, ops).unflatten(0, (SEQUENCES, -1)))
    return torch.cat(logits, dim=1)
