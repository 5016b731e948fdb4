"""What the identities need from a framework. Arrays cross this interface as numpy float32."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
C = TypeVar("C")

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


class Backend(Protocol[C]):
    """A model and its caches: the plain one, and the arm's own, which is plain for `auto`."""

    name: str
    model: str
    kv: str
    dtype: str
    tokenizer: Any
    numbers_per_token: int
    """Keys and values, over all layers, heads and channels."""

    def fingerprint(self) -> str:
        """A digest of the model's config and of a sample of each weight tensor."""

    def new_cache(self, *, own: bool) -> C: ...

    def feed(self, cache: C, tokens: Sequence[int], position: int) -> Floats:
        """Append `tokens`, numbered from `position`, and return the next token's logits."""

    def fork(self, cache: C) -> C:
        """A cache with the same content, which can grow without changing `cache`."""

    def states(self, plain: C) -> list[Floats]:
        """Each layer's keys and then its values, as [heads, tokens, head size]."""

    def replay(self, plain: C, pieces: Sequence[int]) -> C:
        """The arm's own cache, given the states of `plain` in pieces of these lengths."""

    def select(self, plain: C, positions: Sequence[int]) -> C:
        """The sparse path: a cache of those tokens alone, each at its original position."""

    def quantize(self, plain: C, bits: int) -> C: ...

    def dump(self, own: C) -> bytes:
        """The stored form, as safetensors."""

    def restore(self, payload: bytes, tokens: int) -> C: ...

    def held_bytes(self, cache: C) -> int:
        """Measured from the arrays that the cache holds."""

    def formula_bytes(self, tokens: int, bits: int | None = None) -> int:
        """What a plain or quantized cache should hold, from the model's shape alone."""

    def allocate(self, build: Callable[[], C]) -> tuple[C, int]:
        """Call `build`, and ask the framework's allocator how many more bytes are then in use."""
