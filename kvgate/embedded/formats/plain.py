"""`auto`: keys and values in the model's own dtype."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvgate.embedded.cache import Store, StoredCache, StoredLayer


class PlainStore(Store):
    def __init__(self) -> None:
        self.data = torch.empty(0, 0, 0, 0)

    @property
    def format_name(self) -> str:
        return "auto"

    def __len__(self) -> int:
        return self.data.shape[2]

    def append(self, states: Tensor) -> None:
        # The first states are copied too: they can be a view that keeps a fused QKV output alive.
        self.data = torch.cat([self.data, states] if len(self) else [states], dim=2)

    def read(self) -> Tensor:
        return self.data.clone()

    def update(self, states: Tensor) -> Tensor:
        self.append(states)
        return self.data  # nothing was lost, so attention needs no copy

    def truncate(self, tokens: int) -> None:
        self.data = self.data[:, :, :tokens].clone()


def auto(config: PreTrainedConfig) -> StoredCache:
    return StoredCache(config, lambda: StoredLayer(PlainStore(), PlainStore()))
