"""Measure a cache's memory from the tensors that it really holds."""

from collections import deque
from types import ModuleType

from torch import Tensor
from transformers import Cache

from kvgate.core import InputError

_SHORT, _LONG = 512, 1024


def held_bytes(root: object) -> int:
    """The size of every storage reachable from `root`, so views and stray copies count in full."""
    storages: dict[int, int] = {}
    seen: set[int] = set()
    pending = [root]
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            storage = item.untyped_storage()
            storages[storage.data_ptr()] = storage.nbytes()
        elif isinstance(item, dict):
            pending.extend(item.values())
        elif isinstance(item, list | tuple | set | deque):
            pending.extend(item)
        elif hasattr(item, "__dict__") and not isinstance(item, type | ModuleType):
            pending.extend(vars(item).values())
    return sum(storages.values())


def bytes_per_token(cache: Cache, samples: list[tuple[Tensor, Tensor]]) -> float:
    """Fill the empty `cache` with states shaped like each layer's sample, and measure its growth.

    Growth between two lengths leaves out fixed costs, such as a full-precision tail. A cache
    that has stopped growing is charged its average instead.
    """
    sizes = []
    for tokens in _SHORT, _LONG - _SHORT:
        for index, (keys, values) in enumerate(samples):
            cache.update(_synthetic(keys, tokens), _synthetic(values, tokens), index)
        sizes.append(held_bytes(cache))
    if not sizes[1]:
        raise InputError(
            f"A {type(cache).__name__} holds no torch tensors, so its memory cannot be measured. "
            "Keep the stored form in tensors, as attributes of the cache or of its layers."
        )
    return max(0, sizes[1] - sizes[0]) / (_LONG - _SHORT) or sizes[1] / _LONG


def _synthetic(sample: Tensor, tokens: int) -> Tensor:
    return sample.repeat(1, 1, tokens // sample.shape[2] + 1, 1)[:, :, :tokens].contiguous()
