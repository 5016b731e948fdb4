"""The cache formats by name. Each is a factory: model config in, empty transformers cache out."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, cast

from kvgate.core import InputError, suggest

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedConfig

CacheFactory = Callable[["PreTrainedConfig"], "Cache"]

# Import paths, so that names can be checked where torch is not installed.
FORMATS: Mapping[str, str] = {
    "auto": "kvgate.embedded.formats.plain:auto",
    "fp8": "kvgate.embedded.formats.fp8:fp8",
    "int8_kivi": "kvgate.embedded.formats.kivi:int8_kivi",
    "int4_kivi": "kvgate.embedded.formats.kivi:int4_kivi",
    "int2_kivi": "kvgate.embedded.formats.kivi:int2_kivi",
    "int2_kivi_per_token": "kvgate.embedded.formats.kivi:int2_kivi_per_token",
    "sink_window": "kvgate.embedded.formats.eviction:sink_window",
    "window": "kvgate.embedded.formats.eviction:window",
    "random_eviction": "kvgate.embedded.formats.eviction:random_eviction",
}


def is_import_path(name: str) -> bool:
    """Whether `name` has the form `module:factory_or_class`, which names a user's own cache."""
    module, _, attribute = name.partition(":")
    return all(part.isidentifier() for part in f"{module}.{attribute}".split("."))


def check_format(name: str) -> None:
    if name in FORMATS or is_import_path(name):
        return
    fix = suggest(name, FORMATS)
    if set(name) & set(":./"):
        fix = "Name your own cache as module:class, such as my_cache:MyCache for my_cache.py."
    raise InputError(f"The embedded engine has no KV format {name!r}. {fix}")


def load_format(name: str) -> CacheFactory:
    check_format(name)
    if is_import_path(name):
        from kvgate.embedded.formats.custom import import_factory

        return import_factory(name)
    return cast(CacheFactory, pkgutil.resolve_name(FORMATS[name]))
