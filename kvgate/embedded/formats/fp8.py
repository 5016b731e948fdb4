"""`fp8`: one e4m3 byte a number with a scale of 1, as in vLLM without calibrated scales."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvgate.embedded.cache import Store, StoredCache, StoredLayer

_E4M3 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_E4M3).max


class Fp8Store(Store):
    def __init__(self) -> None:
        self.codes = torch.empty(0, 0, 0, 0, dtype=torch.uint8)
        self.dtype = torch.float32

    @property
    def format_name(self) -> str:
        return "fp8"

    def __len__(self) -> int:
        return self.codes.shape[2]

    def append(self, states: Tensor) -> None:
        self.dtype = states.dtype
        # e4m3 has no infinity, so an overflow would be stored as NaN.
        codes = states.clamp(-_LARGEST, _LARGEST).to(_E4M3).view(torch.uint8)
        self.codes = torch.cat([self.codes, codes] if len(self) else [codes], dim=2)

    def read(self) -> Tensor:
        return self.codes.view(_E4M3).to(self.dtype)

    def truncate(self, tokens: int) -> None:
        self.codes = self.codes[:, :, :tokens].clone()


def fp8(config: PreTrainedConfig) -> StoredCache:
    return StoredCache(config, lambda: StoredLayer(Fp8Store(), Fp8Store()))
