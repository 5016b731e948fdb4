"""Gates for KV cache changes. `__all__` and `kvgate.stats.__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvgate.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Import on first use, since pytest loads this package into every run on the machine."""
    if name == "stats":
        return import_module("kvgate.stats")
    if name == "__version__":
        return import_module("kvgate.core.version").__version__
    # Python asks here before it imports a subpackage, whose name is in lower case.
    if name[0].isupper() or name in ("__all__", "together"):
        return getattr(import_module("kvgate.api"), name)
    raise AttributeError(f"module 'kvgate' has no attribute {name!r}")
