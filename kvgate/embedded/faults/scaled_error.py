"""KIVI's own error, scaled: changes that leave a needle score untouched."""

from functools import partial

import torch
from torch import Tensor

from kvgate.embedded.faults.planting import replace_stores
from kvgate.embedded.formats.kivi import KiviStore


class _MoreError(KiviStore):
    factor = 1.2
    exact: Tensor | None = None

    def flush(self, states: Tensor) -> None:
        past = [] if self.exact is None else [self.exact[:, :, : self.packed_tokens]]
        self.exact = torch.cat([*past, states], dim=2)
        super().flush(states)

    def read(self) -> Tensor:
        states = super().read()
        if self.exact is not None:
            packed, exact = (each[:, :, : self.packed_tokens] for each in (states, self.exact))
            packed.copy_(exact + self.factor * (packed - exact))
        return states


class _NoError(_MoreError):
    """It packs its blocks, and attention reads a full-precision copy."""

    factor = 0.0


more_key_error = partial(replace_stores, keys=_MoreError)
no_error = partial(replace_stores, keys=_NoError, values=_NoError)
