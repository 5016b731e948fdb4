"""The identities' backend for transformers: the embedded engine's own model and caches."""

import copy
import gc
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch._C._profiler import _ExtraFields_Allocation
from transformers import Cache

from kvgate.embedded.cache import StoredCache
from kvgate.embedded.footprint import held_bytes
from kvgate.embedded.formats import is_import_path, load_format
from kvgate.embedded.formats.custom import try_out
from kvgate.embedded.formats.kivi import GROUP, RESIDUAL, kivi
from kvgate.embedded.formats.plain import auto
from kvgate.embedded.identities.backend import ITEM_BYTES, Floats
from kvgate.embedded.identities.leaves import dump_leaves, restore_leaves
from kvgate.embedded.loading import load_model
from kvgate.embedded.settings import Settings

_SAMPLED_WEIGHTS = 1024


class TransformersBackend:
    name = "transformers"

    def __init__(self, settings: Settings) -> None:
        self._factory = load_format(settings.kv)
        self._model = load_model(settings)
        self._config = config = self._model.config
        self.model, self.kv, self.tokenizer = settings.model, settings.kv, self._model.tokenizer
        self.dtype = str(self._model.module.dtype).removeprefix("torch.")
        heads = config.num_attention_heads
        self._head_size: int = getattr(config, "head_dim", None) or config.hidden_size // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        self.numbers_per_token: int = 2 * config.num_hidden_layers * kv_heads * self._head_size
        with torch.inference_mode():
            self._samples = self._model.sample_states()
            if is_import_path(self.kv):
                try_out(self.kv, self._factory, self._model)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self._config.to_json_string().encode())
        for weight in self._model.module.parameters():
            sample = weight.detach().flatten()[:: max(1, weight.numel() // _SAMPLED_WEIGHTS)]
            digest.update(_floats(sample).tobytes())
        return digest.hexdigest()

    def new_cache(self, *, own: bool) -> Cache:
        return self._factory(self._config) if own else auto(self._config)

    def feed(self, cache: Cache, tokens: Sequence[int], position: int) -> Floats:
        return _floats(self._model.forward(tokens, position, cache))

    @torch.inference_mode()
    def fork(self, cache: Cache) -> Cache:
        if isinstance(cache, StoredCache):
            return cache.fork(cache.get_seq_length())  # as the prefix cache does
        return copy.deepcopy(cache)

    def states(self, plain: Cache) -> list[Floats]:
        return [_floats(part[0]) for pair in _read(plain) for part in pair]

    def replay(self, plain: Cache, pieces: Sequence[int]) -> Cache:
        cache, start, layers = self.new_cache(own=True), 0, _read(plain)
        for length in pieces:
            piece = slice(start, start + length)
            _fill(cache, ((k[:, :, piece].clone(), v[:, :, piece].clone()) for k, v in layers))
            start += length
        return cache

    def select(self, plain: Cache, positions: Sequence[int]) -> Cache:
        rows = torch.tensor(positions, device=self._model.device)
        return _fill(auto(self._config), ((k[:, :, rows], v[:, :, rows]) for k, v in _read(plain)))

    def quantize(self, plain: Cache, bits: int) -> Cache:
        return _fill(kivi(self._config, bits), _read(plain))

    def dump(self, own: Cache) -> bytes:
        return dump_leaves(own)

    @torch.inference_mode()
    def restore(self, payload: bytes, tokens: int) -> Cache:
        # Stand-in states give the cache its structure, and would show if any stayed behind.
        rows = torch.arange(tokens, device=self._model.device) % 2
        stand_ins = ((k[:, :, rows], v[:, :, rows]) for k, v in self._samples)
        cache = _fill(self.new_cache(own=True), stand_ins)
        restore_leaves(cache, payload)
        return cache

    def held_bytes(self, cache: Cache) -> int:
        return held_bytes(cache)

    def formula_bytes(self, tokens: int, bits: int | None = None) -> int:
        packed = 0 if bits is None else max(0, math.ceil((tokens - RESIDUAL) / GROUP)) * GROUP
        numbers = packed * self.numbers_per_token
        groups = numbers // 2 // GROUP + numbers // 2 // min(GROUP, self._head_size)
        tail = (tokens - packed) * self.numbers_per_token * ITEM_BYTES[self.dtype]
        return numbers * (bits or 0) // 8 + groups * 4 + tail  # a 16-bit scale and zero point

    def allocate(self, build: Callable[[], Cache]) -> tuple[Cache, int]:
        gc.collect()
        if self._model.device.type == "cuda":
            before = _requested_on_cuda()
            cache = build()
            gc.collect()
            return cache, _requested_on_cuda() - before
        # The CPU allocator keeps no total, but it reports each allocation and release here.
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            cache = build()
            gc.collect()
        return cache, _still_allocated(profile)


def _still_allocated(profile: torch.autograd.profiler.profile) -> int:
    """Go by address: an older block's release has the size that an earlier profile saw there."""
    assert profile.kineto_results is not None
    events = list(profile.kineto_results.experimental_event_tree())
    for event in events:
        events += event.children
    sizes = {}
    for event in sorted(events, key=lambda event: event.start_time_ns):
        if isinstance(block := event.extra_fields, _ExtraFields_Allocation):
            sizes[block.ptr] = max(0, block.alloc_size)
    return sum(sizes.values())


def _read(plain: Cache) -> list[tuple[Tensor, Tensor]]:
    layers = cast(StoredCache, plain).layers
    return [(layer.key_store.read(), layer.value_store.read()) for layer in layers]


@torch.inference_mode()
def _fill(cache: Cache, layers: Iterable[tuple[Tensor, Tensor]]) -> Cache:
    for index, (keys, values) in enumerate(layers):
        cache.update(keys, values, index)
    return cache


def _floats(tensor: Tensor) -> Floats:
    return tensor.float().cpu().numpy()


def _requested_on_cuda() -> int:
    return int(torch.cuda.memory_stats()["requested_bytes.all.current"])
