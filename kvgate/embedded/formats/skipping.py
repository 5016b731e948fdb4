"""Keep some layers in full precision, as vLLM's --kv-cache-dtype-skip-layers does."""

from collections.abc import Collection
from typing import Any

from torch import Tensor
from transformers import Cache, PreTrainedConfig

from kvgate.core import InputError
from kvgate.embedded.cache import StoredCache, StoredLayer
from kvgate.embedded.formats import CacheFactory
from kvgate.embedded.formats.plain import PlainStore


class Skipping(Cache):
    """A user's own cache need not be made of layers, so the skipped ones go around it."""

    def __init__(self, inner: Cache, plain: dict[int, StoredLayer]) -> None:
        super().__init__(layers=[])
        self.inner = inner
        self.plain = plain

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx in self.plain:
            return self.plain[layer_idx].update(key_states, value_states)
        return self.inner.update(key_states, value_states, layer_idx, *args, **kwargs)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return next(iter(self.plain.values())).get_seq_length()


def skipping(new_cache: CacheFactory, skipped: Collection[int], *, is_custom: bool) -> CacheFactory:
    def with_plain_layers(config: PreTrainedConfig) -> Cache:
        if max(skipped) >= config.num_hidden_layers:
            raise InputError(
                f"--kv-cache-dtype-skip-layers names layer {max(skipped)}. "
                f"This model's are 0 to {config.num_hidden_layers - 1}."
            )
        cache = new_cache(config)
        plain = {index: StoredLayer(PlainStore(), PlainStore()) for index in skipped}
        if is_custom or not isinstance(cache, StoredCache):
            return Skipping(cache, plain)
        cache.layers = [plain.get(index, layer) for index, layer in enumerate(cache.layers)]
        return cache

    return with_plain_layers if skipped else new_cache
