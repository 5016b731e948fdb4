"""Build the next item while a server works on this one."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise

from kvgate.core import Item, KvgateError

_SENT_S = 0.005
# Building holds the event loop, so it must be over long before a timed reply can come.
_HEADROOM = 10


class ItemsAhead:
    def __init__(self, build: Callable[[int], Item], indices: Sequence[int]) -> None:
        self._build = build
        self._after = dict(pairwise(indices))
        self._ready: dict[int, Item] = {}
        self._building_s = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def take(self, index: int, quickest_reply_s: float) -> Item:
        if self._timer:
            self._timer.cancel()
        item = self._ready.pop(index, None) or self._built(index)
        if index in self._after and quickest_reply_s > _HEADROOM * (self._building_s + _SENT_S):
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_SENT_S, self._prepare, self._after[index])
        return item

    def _prepare(self, index: int) -> None:
        with suppress(KvgateError):  # it is raised again when the item is due
            self._ready[index] = self._built(index)

    def _built(self, index: int) -> Item:
        started = time.perf_counter()
        item = self._build(index)
        item.digest  # noqa: B018 - it is cached
        self._building_s = time.perf_counter() - started
        return item
