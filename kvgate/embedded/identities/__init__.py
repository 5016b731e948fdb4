"""Identities that a KV cache must satisfy, checked in process. Only `open_study` loads a model."""

from importlib.util import find_spec
from typing import Literal

from kvgate.core import InputError, MeasurementError, suggest
from kvgate.embedded.formats import check_format
from kvgate.embedded.identities.result import StepResult
from kvgate.embedded.identities.study import STEPS, Study
from kvgate.embedded.settings import Settings

__all__ = ["STEPS", "StepResult", "Study", "open_study"]

_DTYPES = "float32", "bfloat16", "float16"
_NEEDS = {
    "transformers": ("embedded", ["torch", "safetensors", "zstandard"]),
    "mlx": ("mlx", ["mlx", "mlx_lm", "zstandard"]),
}


def open_study(
    backend: Literal["transformers", "mlx"],
    model: str,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    device: str = "auto",
    kv: str = "auto",
) -> Study:
    """Load `model`. `kv` is a format of the embedded engine, or the import path of a cache."""
    if backend not in _NEEDS:
        raise InputError(f"There is no backend {backend!r}. {suggest(backend, _NEEDS)}")
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(f"The identities cannot run in {dtype!r}. {suggest(dtype, _DTYPES)}")
    if backend == "mlx" and kv != "auto":
        raise InputError(
            f"MLX cannot run the cache {kv!r}: it checks mlx-lm's own caches, as 'auto'. "
            'Use --kv=auto, or set backend = "transformers" under [cache].'
        )
    check_format(kv)
    extra, modules = _NEEDS[backend]
    if missing := [name for name in modules if find_spec(name) is None]:
        raise MeasurementError(
            f"The cache identities on {backend} need {' and '.join(missing)}. "
            f"Install with: pip install 'kvgate[{extra}]'"
        )
    settings = Settings(kv, model, revision, dtype=dtype, device=device)
    if backend == "mlx":
        from kvgate.embedded.identities.on_mlx import MlxBackend

        return Study(MlxBackend(settings))
    from kvgate.embedded.identities.on_transformers import TransformersBackend

    return Study(TransformersBackend(settings))
