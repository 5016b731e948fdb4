"""What `kvgate serve` was asked for. None means the default for the device or the model."""

from collections.abc import Sequence
from dataclasses import dataclass

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_DTYPE = {"cpu": "float32", "cuda": "bfloat16"}
DEFAULT_POOL_MIB = {"cpu": 512, "cuda": 8192}


@dataclass(frozen=True)
class Settings:
    kv: str
    model: str = DEFAULT_MODEL
    revision: str | None = None
    served_name: str | None = None
    dtype: str | None = None
    device: str = "auto"
    max_context: int | None = None
    chunk: int | None = None
    prefix_cache: bool = True
    pool_mib: int | None = None
    random_weights: bool = False
    fault: str | None = None
    skip_layers: Sequence[int] = ()
