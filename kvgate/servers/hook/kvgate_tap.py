"""The tap that `kvgate diagnose` puts between a model's layers and their KV cache.

It obeys `order.json` in the server's folder, which holds for one request. With no order it does
nothing. `kvgate.servers.tap` writes the orders, and says what they mean.
States are [KV heads, tokens, head size] throughout.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import re
from pathlib import Path
from typing import Any

_WORST = 1e6  # it also stands for what is not finite
_PARTS = ("keys", "values")


class Tap:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._order: dict[str, Any] = {}
        self.recorded: dict[int, list[Any]] = {}
        self._exact: dict[int, list[Any]] = {}
        self._meters: dict[int, _Meter] = {}

    def order(self) -> dict[str, Any]:
        try:
            order = json.loads((self._folder / "order.json").read_bytes())
        except FileNotFoundError:
            order = {}
        if order != self._order:
            self._order, self._exact, self._meters = order, {}, {}
            if order.get("mode") == "record":
                self.recorded = self._exact
            elif order.get("mode") == "switch":
                self.recorded = {}  # a long recording takes gigabytes
        return self._order

    def chunk(self) -> int | None:
        if chunk := self.order().get("chunk"):
            (self._folder / f"{self._order['id']}.chunked").touch()
        return chunk

    def keep_exact(self, layer: int, new: list[Any]) -> None:
        import torch

        past = self._exact.get(layer) or [each[:, :0] for each in new]
        self._exact[layer] = [torch.cat(pair, dim=1) for pair in zip(past, new, strict=True)]

    def switched(self, layer: int, read: list[Any]) -> list[Any]:
        """Return what attention is to see: the stored form only where the order names it."""
        exact = self._exact[layer]
        lossy = [layer in self._order[part] for part in _PARTS]
        if any(lossy) and read[0].shape != exact[0].shape:  # evicted keys take their values along
            return read
        return [read[n] if lossy[n] else exact[n] for n in range(len(_PARTS))]

    def meter(self, layer: int) -> _Meter | None:
        """A layer that cannot hold the donor's states has none."""
        own, donor = self.recorded.get(layer), self._order["donor"]
        states = own if donor is None else self.recorded.get(donor)
        if layer not in self._meters and own and states and own[0].shape == states[0].shape:
            if donor is not None:
                states = [_signed(each, layer) for each in states]
            file = self._folder / f"{self._order['id']}.{layer}.{os.getpid()}.json"
            self._meters[layer] = _Meter(states, self._order["until"], file)
        return self._meters.get(layer)


class _Meter:
    """Feeds one layer recorded states, and measures how far what it reads back is from them."""

    def __init__(self, states: list[Any], until: int, file: Path) -> None:
        self._states = states
        self._until = until
        self._file = file
        self._sizes = [_norms(each).square().mean().clamp(min=1e-30) for each in states]
        self._by_token = [size.new_zeros(until) for size in self._sizes]
        self._by_step: list[list[Any]] = [[], [], []]
        self._lengths = [0]

    def feed(self, count: int) -> list[Any]:
        past = self._lengths[-1]
        self._lengths.append(past + count)
        return [each[:, past : past + count].clone() for each in self._states]

    def measure(self, read: list[Any], attention_error: Any = 0.0) -> None:
        length = self._lengths[-1]
        for part, got in enumerate(read):
            if got.shape[1] != length:
                self._by_step[part].append(abs(1 - got.shape[1] / length))
                continue
            gaps = _norms(got - self._states[part][:, :length]).square_().div_(self._sizes[part])
            gaps.nan_to_num_(_WORST, _WORST).clamp_(max=_WORST)
            self._by_token[part][:length].clamp_(min=gaps)
            if self._lengths[1] == 1:
                gaps[0] = 0  # decode alone still has one token from a prefill
            self._by_step[part].append(gaps.mean())
        self._by_step[-1].append(attention_error)
        if length == self._until:
            found = {
                "lengths": self._lengths[1:],
                "by_token": [each.tolist() for each in self._by_token],
                "by_step": [list(map(float, each)) for each in self._by_step],
            }
            self._file.write_text(json.dumps(found))


def _signed(states: Any, layer: int) -> Any:
    """Negate some heads. That costs a format no more, but shows a read of another layer's cache."""
    signs = [-1 if layer >> head & 1 else 1 for head in range(len(states))]
    return states * states.new_tensor(signs)[:, None, None]


def _norms(states: Any) -> Any:
    return states.float().norm(dim=(0, 2))


@functools.cache
def _tap() -> Tap:
    return Tap(Path(os.environ["KVGATE_SOURCE_RECORD"]).parent)


def tap_embedded(module: Any) -> None:
    """It sits on `update`, so it fits any transformers cache."""
    import torch

    generate, last_logits = module.Engine.generate, module.Model.last_logits

    def generate_in_chunks(engine: Any, job: Any) -> Any:
        chunk = _tap().chunk()
        return generate(engine, dataclasses.replace(job, chunk=chunk) if chunk else job)

    @torch.inference_mode()
    def tapped(model: Any, tokens: Any, position: int, cache: Any, count: int) -> Any:
        mode = _tap().order().get("mode")
        if mode == "replay":  # the states are known, so the model need not run
            for layer in _tap().recorded:
                if meter := _tap().meter(layer):
                    keys, values = meter.feed(len(tokens))
                    meter.measure(
                        [each[0] for each in cache.update(keys[None], values[None], layer)]
                    )
            return torch.zeros(count, model.vocab_size)
        if mode is None:
            return last_logits(model, tokens, position, cache, count)
        cache.update = functools.partial(_switched_update, cache.update)
        try:
            return last_logits(model, tokens, position, cache, count)
        finally:
            del cache.update

    module.Engine.generate, module.Model.last_logits = generate_in_chunks, tapped


def _switched_update(
    update: Any, keys: Any, values: Any, layer: int, *more: Any, **named: Any
) -> Any:
    _tap().keep_exact(layer, [keys[0], values[0]])
    read = [each[0] for each in update(keys, values, layer, *more, **named)]
    return tuple(each[None] for each in _tap().switched(layer, read))


def tap_kivi(module: Any) -> None:
    """`module` is the attention backend of the `int4_kivi` plugin."""
    forward, attend = module.KiviAttention.forward, module.attend
    caches: list[Any] = []

    def attend_and_show(query: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
        caches[:] = [cache]
        return attend(query, cache, *args, **kwargs)

    def tapped(
        self: Any, layer: Any, query: Any, key: Any, value: Any, *more: Any, **named: Any
    ) -> Any:
        mode = _tap().order().get("mode")
        requests: list[Any] = getattr(more[1], "requests", [])  # of the step, after the pages
        if mode is None or len(requests) != 1:
            return forward(self, layer, query, key, value, *more, **named)
        index = int(re.findall(r"\.(\d+)", layer.layer_name)[0])
        count = requests[0].length - requests[0].past
        meter = _tap().meter(index) if mode == "replay" else None
        if meter:
            key, value = (each.transpose(0, 1).contiguous() for each in meter.feed(count))
        elif mode != "replay":
            _tap().keep_exact(index, [each[:count].transpose(0, 1) for each in (key, value)])
        output = forward(self, layer, query, key, value, *more, **named)
        read = list(caches[0].read(requests[0]))
        if meter:
            right = _attended(query[:count], read, self.scale).nan_to_num()
            error = (output[:count].float() - right).norm() / right.float().norm().clamp(min=1e-30)
            meter.measure(read, error.square().nan_to_num(_WORST).clamp(max=_WORST))
            output[:count] = right  # so that a broken kernel does not spoil the later layers
        elif mode != "replay" and not all(index in _tap().order()[part] for part in _PARTS):
            output[:count] = _attended(query[:count], _tap().switched(index, read), self.scale)
        return output

    module.KiviAttention.forward, module.attend = tapped, attend_and_show


def _attended(query: Any, states: list[Any], scale: float) -> Any:
    """`query` and the result are [new tokens, heads, head size]."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    keys, values = (each.repeat_interleave(query.shape[1] // len(each), 0) for each in states)
    tokens, length = len(query), keys.shape[1]
    mask = torch.ones(tokens, length, dtype=torch.bool, device=query.device).tril_(length - tokens)
    # Not cuDNN, which builds a new plan for every length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        attended = torch.nn.functional.scaled_dot_product_attention(
            query.transpose(0, 1)[None], keys[None], values[None], attn_mask=mask, scale=scale
        )
    return attended[0].transpose(0, 1)


def tap_scheduler(module: Any) -> None:
    """Make vLLM's chunks smaller, with no restart."""
    schedule = module.Scheduler.schedule

    def in_chunks(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        usual = scheduler.max_num_scheduled_tokens
        scheduler.max_num_scheduled_tokens = min(_tap().chunk() or usual, usual)
        try:
            return schedule(scheduler, *args, **kwargs)
        finally:
            scheduler.max_num_scheduled_tokens = usual

    module.Scheduler.schedule = in_chunks
