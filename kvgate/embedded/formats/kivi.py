"""KIVI (arXiv 2402.02750): asymmetric min-max quantization in groups of 32.

Keys are grouped along tokens within a channel, values along channels within a token.
Unlike the paper, both leave the full-precision tail one 32-token block at a time, so the tail
of a long sequence always holds 97 to 128 tokens.
"""

from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvgate.core import InputError
from kvgate.embedded.cache import BLOCK_SIZE, Store, StoredCache, StoredLayer
from kvgate.embedded.formats.packing import pack, unpack

GROUP = BLOCK_SIZE  # a cut between blocks must not split a group of keys
RESIDUAL = 128


class Blocks(NamedTuple):
    """Quantized tokens. Every tensor starts with [batch, heads, blocks]."""

    codes: Tensor
    scale: Tensor
    zero: Tensor


class KiviStore(Store):
    def __init__(self, bits: int, along: Literal["tokens", "channels"]) -> None:
        self.bits = bits
        self.along = along
        self.blocks: Blocks | None = None
        self.tail = torch.empty(0, 0, 0, 0)

    @property
    def format_name(self) -> str:
        return f"int{self.bits}_kivi"

    @property
    def packed_tokens(self) -> int:
        return 0 if self.blocks is None else self.blocks.codes.shape[2] * GROUP

    def __len__(self) -> int:
        return self.packed_tokens + self.tail.shape[2]

    def append(self, states: Tensor) -> None:
        tail = torch.cat([self.tail, states] if len(self) else [states], dim=2)
        if aged := _aged(tail.shape[2]):
            self.flush(tail[:, :, :aged])
            tail = tail[:, :, aged:].clone()  # a view would keep the flushed tokens in memory
        self.tail = tail

    def flush(self, states: Tensor) -> None:
        new = self.quantize(states)
        if self.blocks is not None:
            new = Blocks(*(torch.cat(pair, dim=2) for pair in zip(self.blocks, new, strict=True)))
        self.blocks = new

    def quantize(self, states: Tensor) -> Blocks:
        groups = self._grouped(states.float())
        axis = 3 if self.along == "tokens" else -1
        low, high = groups.amin(axis, keepdim=True), groups.amax(axis, keepdim=True)
        top = 2**self.bits - 1
        half = torch.bfloat16 if states.dtype == torch.bfloat16 else torch.float16
        largest = torch.finfo(half).max
        zero = low.clamp(-largest, largest).to(half)
        scale = ((high - low) / top).clamp(max=largest).to(half)
        # Round against the 16-bit scale and zero point, since those are what `read` will have.
        step = scale.float().clamp(min=torch.finfo(torch.float32).tiny)
        codes = (groups - zero).div_(step).round_().clamp_(0, top).to(torch.uint8)
        return Blocks(pack(codes.flatten(3), self.bits), scale, zero)

    def read(self) -> Tensor:
        batch, heads, _, head_size = self.tail.shape
        states = self.tail.new_empty(batch, heads, len(self), head_size)
        states[:, :, self.packed_tokens :] = self.tail
        if self.blocks is not None:
            codes, scale, zero = self.blocks
            groups = self._grouped(states[:, :, : self.packed_tokens])
            groups.copy_(unpack(codes, self.bits).view(groups.shape))
            torch.addcmul(zero.to(states.dtype), groups, scale.to(states.dtype), out=groups)
        return states

    def reusable(self, shared: int, prompt_tokens: int) -> int:
        # Tokens that the new prompt must hold in full precision cannot come from packed blocks.
        limit = _aged(prompt_tokens)
        return shared if self.packed_tokens <= limit else min(shared, limit)

    def truncate(self, tokens: int) -> None:
        self.tail = self.tail[:, :, : max(0, tokens - self.packed_tokens)].clone()
        if tokens == 0:
            self.blocks = None
        elif self.blocks is not None and tokens < self.packed_tokens:
            self.blocks = Blocks(*(part[:, :, : tokens // GROUP].clone() for part in self.blocks))

    def _grouped(self, states: Tensor) -> Tensor:
        """View as [batch, heads, blocks, 32, channels], the channels split if groups run there."""
        batch, heads, tokens, head_size = states.shape
        shape = batch, heads, tokens // GROUP, GROUP
        if self.along == "tokens":
            return states.view(*shape, head_size)
        if head_size > GROUP and head_size % GROUP:
            raise InputError(
                f"{self.format_name} needs a head size that is a multiple of {GROUP}, and this "
                f"model's is {head_size}. Use another model, or the fp8 format."
            )
        return states.view(*shape, -1, min(GROUP, head_size))


class PerTokenKeys(KiviStore):
    """Keys grouped as values are, which the paper finds worse: their outliers lie in channels."""

    def __init__(self, bits: int) -> None:
        super().__init__(bits, "channels")

    @property
    def format_name(self) -> str:
        return f"{super().format_name}_per_token"


def _aged(tokens: int) -> int:
    """The fewest whole blocks, in tokens, that leave at most RESIDUAL of `tokens` behind."""
    return max(0, (tokens - RESIDUAL + GROUP - 1) // GROUP * GROUP)


def kivi(config: PreTrainedConfig, bits: int) -> StoredCache:
    return StoredCache(
        config, lambda: StoredLayer(KiviStore(bits, "tokens"), KiviStore(bits, "channels"))
    )


int8_kivi = partial(kivi, bits=8)
int4_kivi = partial(kivi, bits=4)
int2_kivi = partial(kivi, bits=2)


def int2_kivi_per_token(config: PreTrainedConfig) -> StoredCache:
    return StoredCache(config, lambda: StoredLayer(PerTokenKeys(2), KiviStore(2, "channels")))
