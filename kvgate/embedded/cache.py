"""The transformers cache that the built-in formats share. A format supplies only its stores.

States have the shape [batch, KV heads, tokens, head size] throughout.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor
from transformers import Cache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin

BLOCK_SIZE = 32


class Store(ABC):
    """The keys, or the values, of one layer in their stored form.

    A store replaces its tensors and never writes into them, so forks can share them.
    """

    @property
    @abstractmethod
    def format_name(self) -> str: ...

    @abstractmethod
    def __len__(self) -> int:
        """The number of tokens held."""

    @abstractmethod
    def append(self, states: Tensor) -> None: ...

    @abstractmethod
    def read(self) -> Tensor:
        """Rebuild every token from its stored form, in a tensor that the caller may change."""

    @abstractmethod
    def truncate(self, tokens: int) -> None:
        """Keep the first `tokens` tokens: all of them, or a multiple of the block size."""

    def update(self, states: Tensor) -> Tensor:
        """Append `states`; return what attention sees: the stored past, then `states` as given."""
        past = len(self)
        self.append(states)
        if past == 0:
            return states
        seen = self.read()
        seen[:, :, past:] = states
        return seen

    def reusable(self, shared: int, prompt_tokens: int) -> int:
        """How many of its first `shared` tokens can start a prompt of `prompt_tokens`."""
        return shared

    def fork(self, tokens: int) -> Self:
        twin = copy.copy(self)
        if tokens < len(self):
            twin.truncate(tokens)
        return twin


class StoredLayer(CacheLayerMixin):
    is_sliding = False

    def __init__(self, key_store: Store, value_store: Store) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.key_store = key_store
        self.value_store = value_store

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.lazy_initialization(key_states, value_states)
        return self.key_store.update(key_states), self.value_store.update(value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return len(self.key_store) + query_length, 0

    def get_seq_length(self) -> int:
        return len(self.key_store)

    def get_max_length(self) -> int:
        return -1  # transformers' value for "no limit"

    get_max_cache_shape = get_max_length  # its name in earlier transformers 5 releases

    def reset(self) -> None:
        self.key_store.truncate(0)
        self.value_store.truncate(0)

    def reusable(self, shared: int, prompt_tokens: int) -> int:
        stores = self.key_store, self.value_store
        return min(store.reusable(shared, prompt_tokens) for store in stores)

    def fork(self, tokens: int) -> Self:
        twin = copy.copy(self)
        twin.key_store = self.key_store.fork(tokens)
        twin.value_store = self.value_store.fork(tokens)
        return twin


class StoredCache(Cache):
    """A cache that can be cut at a block boundary, which the prefix cache needs."""

    layers: list[StoredLayer]  # type: ignore[assignment]

    def __init__(self, config: PreTrainedConfig, new_layer: Callable[[], StoredLayer]) -> None:
        super().__init__(layers=[new_layer() for _ in range(config.num_hidden_layers)])

    @property
    def format_name(self) -> str:
        names = (layer.key_store.format_name for layer in self.layers)
        return next((name for name in names if name != "auto"), "auto")

    def reusable(self, shared: int, prompt_tokens: int) -> int:
        return min(layer.reusable(shared, prompt_tokens) for layer in self.layers)

    def fork(self, tokens: int) -> Self:
        """An independent cache that holds the first `tokens` tokens in the same stored form."""
        twin = copy.copy(self)
        twin.layers = [layer.fork(tokens) for layer in self.layers]
        return twin
