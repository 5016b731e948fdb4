"""Pack 2-, 4- or 8-bit codes into bytes along the last dimension.

A row is cut into 8 / bits equal runs, and run k goes in the k-th bit field of the bytes.
Unpacking is then one shift and one mask over contiguous memory, with no interleaving.
"""

import torch
from torch import Tensor


def pack(codes: Tensor, bits: int) -> Tensor:
    first, *rest = codes.chunk(8 // bits, dim=-1)
    packed = first.clone(memory_format=torch.contiguous_format)
    for index, run in enumerate(rest, start=1):
        packed |= run << (index * bits)
    return packed


def unpack(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    runs = [packed, *(packed >> shift for shift in range(bits, 8, bits))]
    return torch.cat(runs, dim=-1).bitwise_and_(2**bits - 1)
