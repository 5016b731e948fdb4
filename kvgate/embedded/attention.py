"""Causal attention for one sequence, with no mask tensor wherever torch has a kernel for that.

transformers builds a dense mask as soon as a chunk follows cached tokens, which rules out the
flash kernel. It builds none for an attention function that is registered without a mask function.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AttentionInterface

from kvgate.core import InputError

ATTENTION = "kvgate_causal"
_UNSUPPORTED = {
    "softcap": "soft-capped attention scores",
    "s_aux": "learned attention sinks",
    "position_bias": "a position bias in attention",
}


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attend from the newest tokens, `query`, to every token up to each of them."""
    for name, feature in _UNSUPPORTED.items():
        if kwargs.get(name) is not None:
            raise InputError(
                f"The embedded engine cannot serve {feature}. Use vLLM for this model."
            )
    if attention_mask is not None:
        raise InputError("The embedded engine cannot serve a model's own attention mask. Use vLLM.")

    batch, heads, queries, _ = query.shape
    kv_heads, keys = key.shape[1:3]
    if queries == 1:
        # Heads that share keys become rows of one query, so the cache is read once.
        out = sdpa(query.reshape(batch, kv_heads, heads // kv_heads, -1), key, value, scale=scaling)
        return out.reshape(batch, 1, heads, -1), None

    if query.is_cuda and query.dtype == torch.float32:
        # The one fused CUDA kernel that takes float32 does not take shared heads.
        key = key.repeat_interleave(heads // kv_heads, dim=1)
        value = value.repeat_interleave(heads // kv_heads, dim=1)
    out = sdpa(
        query,
        key,
        value,
        attn_mask=None if queries == keys else causal_lower_right(queries, keys),
        is_causal=queries == keys,
        scale=scaling,
        enable_gqa=key.shape[1] != heads,
    )
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION, attend)
