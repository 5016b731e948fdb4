"""The places where a fault can take hold of an engine."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from transformers import Cache, PreTrainedConfig

from kvgate.embedded.cache import StoredCache
from kvgate.embedded.engine import Engine
from kvgate.embedded.formats.kivi import KiviStore
from kvgate.embedded.prefix_cache import PrefixCache
from kvgate.errors import InputError


def replace_stores(
    engine: Engine, *, keys: type[KiviStore] = KiviStore, values: type[KiviStore] = KiviStore
) -> None:
    """Build each new KIVI cache from these classes."""
    healthy = engine.new_cache

    def new_cache(config: PreTrainedConfig) -> Cache:
        cache = healthy(config)
        for layer in cache.layers if isinstance(cache, StoredCache) else ():
            old_keys, old_values = layer.key_store, layer.value_store
            if isinstance(old_keys, KiviStore) and isinstance(old_values, KiviStore):
                layer.key_store = keys(old_keys.bits, old_keys.along)
                layer.value_store = values(old_values.bits, old_values.along)
        return cache

    if "kivi" not in engine.format_name or not isinstance(
        healthy(engine.model.config), StoredCache
    ):
        raise InputError(
            f"This fault lives in KIVI's groups, and {engine.format_name} has none. "
            "Use --kv int4_kivi."
        )
    engine.new_cache = new_cache


def check_stored(engine: Engine) -> None:
    if not isinstance(engine.new_cache(engine.model.config), StoredCache):
        raise InputError(
            f"This fault lives in blocks, and {engine.format_name} has none. Use --kv auto."
        )


def prefix_cache_of(engine: Engine) -> PrefixCache:
    if engine.prefixes is None:
        raise InputError(
            "This fault lives in the prefix cache, and this server has none. "
            "Use --kv auto, without --no-prefix-cache."
        )
    return engine.prefixes


def overwrite(cache: Cache, change: Callable[[Tensor], Tensor]) -> None:
    """Store every layer's values anew, as `change` makes them."""
    assert isinstance(cache, StoredCache)
    for layer in cache.layers:
        changed = change(layer.value_store.read())
        layer.value_store.truncate(0)
        layer.value_store.append(changed)
