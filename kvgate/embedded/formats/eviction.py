"""Caches that hold 256 tokens and drop the rest, as in StreamingLLM (arXiv 2309.17453).

Unlike in the paper, a kept token keeps its original position. What is kept depends only on the
number of tokens seen, so it is the same in every layer and for every chunk size.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

BUDGET = 256
SINKS = 4
NEWEST = 32
_SEED = 0

Policy = Callable[[int], Tensor]
"""From a number of tokens seen, above the budget, to the positions kept, in order."""


class EvictingLayer(DynamicLayer):
    is_croppable = False

    def __init__(self, policy: Policy) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.policy = policy
        self.seen = 0

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = super().update(key_states, value_states)
        before, self.seen = self.seen, self.seen + key_states.shape[2]
        if self.seen > BUDGET:
            rows = _surviving_rows(self.policy, before, self.seen, keys.device)
            self.keys, self.values = keys.index_select(2, rows), values.index_select(2, rows)
        return keys, values

    def get_seq_length(self) -> int:
        return self.seen  # transformers numbers new tokens from here

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        held = min(self.seen, BUDGET)
        return held + query_length, self.seen - held

    def reset(self) -> None:
        super().reset()
        self.seen = 0


class EvictingCache(Cache):
    """It has no prefix reuse: the opening of a longer prompt is no longer there to be reused."""

    def __init__(self, config: PreTrainedConfig, format_name: str, policy: Policy) -> None:
        super().__init__(layers=[EvictingLayer(policy) for _ in range(config.num_hidden_layers)])
        self.format_name = format_name


@lru_cache(maxsize=1)  # every layer of a forward pass asks the same
def _surviving_rows(policy: Policy, before: int, seen: int, device: torch.device) -> Tensor:
    held = policy(before) if before > BUDGET else torch.arange(before)
    positions = torch.cat([held, torch.arange(before, seen)])
    return torch.searchsorted(positions, policy(seen)).to(device)


def _recent(seen: int) -> Tensor:
    return torch.arange(seen - BUDGET, seen)


def _sinks_and_recent(seen: int) -> Tensor:
    return torch.cat([torch.arange(SINKS), _recent(seen)[SINKS:]])


def _random_and_newest(seen: int) -> Tensor:
    # A position's draw never changes, so a token that has lost its place cannot win it back.
    draws = torch.from_numpy(np.random.default_rng(_SEED).random(seen))
    draws[-NEWEST:] = torch.inf
    return draws.topk(BUDGET).indices.sort().values


def window(config: PreTrainedConfig) -> EvictingCache:
    return EvictingCache(config, "window", _recent)


def sink_window(config: PreTrainedConfig) -> EvictingCache:
    return EvictingCache(config, "sink_window", _sinks_and_recent)


def random_eviction(config: PreTrainedConfig) -> EvictingCache:
    return EvictingCache(config, "random_eviction", _random_and_newest)
