"""Every private name of FlashInfer that we use. A test checks each against the installed release."""

from typing import Any

import flashinfer
import torch

Cache = dict[tuple[str, torch.device], torch.Tensor]


def process_cache() -> Cache:
    """The tensors that FlashInfer keeps for the whole process."""
    return flashinfer.utils._cache_buf


def alibi_slopes(cache: Cache) -> list[torch.Tensor]:
    """A wrapper caches these on its first run, whether or not the model uses them."""
    return [tensor for (name, _), tensor in cache.items() if name.startswith("alibi_slopes")]


def decode_scratch(wrapper: Any) -> list[torch.Tensor | None]:
    """Small tensors that a wrapper allocates for itself. No graph reads them, and each plan rewrites them."""
    return [wrapper._kv_lens_buffer]


def prefill_scratch(wrapper: Any) -> list[torch.Tensor | None]:
    """As `decode_scratch`."""
    return [
        wrapper._kv_lens_buffer,
        wrapper._qo_indptr_buf,
        wrapper._paged_kv_indptr_buf,
        wrapper._paged_kv_last_page_len_buf,
    ]


def replace_query_ramp(decode_wrapper: Any, ramp: torch.Tensor) -> None:
    """The wrapper fills its own ramp once and no plan rewrites it, so it needs one with a wake policy."""
    decode_wrapper._qo_indptr_buf = ramp
