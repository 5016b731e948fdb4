"""The places where a fault can take hold of an engine."""

from collections.abc import Callable
from typing import cast

from torch import Tensor
from transformers import Cache, PreTrainedConfig

from kvgate.core import InputError
from kvgate.embedded.cache import Store, StoredCache
from kvgate.embedded.engine import Engine
from kvgate.embedded.formats.kivi import KiviStore
from kvgate.embedded.prefix_cache import PrefixCache


def replace_stores(
    engine: Engine, *, keys: type[KiviStore] = KiviStore, values: type[KiviStore] = KiviStore
) -> None:
    """Build each new KIVI cache from these classes."""
    healthy = engine.new_cache

    sample = healthy(engine.model.config)
    if "kivi" not in engine.format_name or not isinstance(sample, StoredCache):
        raise InputError(
            f"This fault lives in KIVI's groups, and {engine.format_name} has none. "
            "Use --kv int4_kivi."
        )

    def rebuilt(store: Store, kind: type[KiviStore]) -> Store:
        return kind(store.bits, store.along) if isinstance(store, KiviStore) else store

    def new_cache(config: PreTrainedConfig) -> Cache:
        cache = cast(StoredCache, healthy(config))
        for layer in cache.layers:
            layer.key_store = rebuilt(layer.key_store, keys)
            layer.value_store = rebuilt(layer.value_store, values)
        return cache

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
