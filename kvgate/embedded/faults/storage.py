"""Faults in how KIVI writes and reads its groups."""

from functools import partial

from torch import Tensor

from kvgate.embedded.faults.planting import replace_stores
from kvgate.embedded.formats.kivi import GROUP, Blocks, KiviStore

_LONG, _SINKS, _NEWEST = 320, 4, 256


class _LosesPartialGroup(KiviStore):
    """A prefill writes whole groups only, so the slots of the last, partial one stay empty."""

    def append(self, states: Tensor) -> None:
        if states.shape[2] > 1 and (unwritten := (len(self) + states.shape[2]) % GROUP):
            states = states.clone()
            states[:, :, -unwritten:] = 0
        super().append(states)


class _FlushesWithoutScales(KiviStore):
    """A group that leaves the tail during decode keeps a scale of 1."""

    decoding = False

    def append(self, states: Tensor) -> None:
        self.decoding = states.shape[2] == 1
        super().append(states)

    def quantize(self, states: Tensor) -> Blocks:
        blocks = super().quantize(states)
        return (
            blocks._replace(scale=blocks.scale.new_ones(blocks.scale.shape))
            if self.decoding
            else blocks
        )


class _Underflows(KiviStore):
    """In a long context the old tokens add nothing, as in a narrow accumulator."""

    def read(self) -> Tensor:
        states = super().read()
        if len(self) > _LONG:
            states[:, :, _SINKS:-_NEWEST] = 0
        return states


partial_group = partial(replace_stores, keys=_LosesPartialGroup, values=_LosesPartialGroup)
decode_flush = partial(replace_stores, values=_FlushesWithoutScales)
long_context = partial(replace_stores, values=_Underflows)
