"""Forward passes that take a fixed share longer."""

import time
from collections.abc import Sequence
from functools import partial

from torch import Tensor
from transformers import Cache

from kvgate.embedded.engine import Engine


def _slow(engine: Engine, prefill: float, decode: float) -> None:
    model, forward = engine.model, engine.model.forward

    def slowed(tokens: Sequence[int], position: int, cache: Cache) -> Tensor:
        started = time.perf_counter()
        logits = forward(tokens, position, cache)
        model.synchronize()
        time.sleep((prefill if len(tokens) > 1 else decode) * (time.perf_counter() - started))
        return logits

    model.forward = slowed  # type: ignore[method-assign]


slow_10 = partial(_slow, prefill=0.10, decode=0.10)
slow_40 = partial(_slow, prefill=0.40, decode=0.40)
slow_decode = partial(_slow, prefill=0.0, decode=0.60)


def spikes(engine: Engine) -> None:
    """A quarter of the prefills, chosen by their tokens, stall for three times their length."""
    forward = engine.model.forward

    def stalling(tokens: Sequence[int], position: int, cache: Cache) -> Tensor:
        started = time.perf_counter()
        logits = forward(tokens, position, cache)
        if len(tokens) > 1 and sum(tokens) % 4 == 0:
            time.sleep(3 * (time.perf_counter() - started))
        return logits

    engine.model.forward = stalling  # type: ignore[method-assign]


def slow_gaps(engine: Engine) -> None:
    """One decode step in 16 stalls, which leaves the median gap as it was."""
    forward = engine.model.forward

    def stalling(tokens: Sequence[int], position: int, cache: Cache) -> Tensor:
        started = time.perf_counter()
        logits = forward(tokens, position, cache)
        if len(tokens) == 1 and position % 16 == 4:
            time.sleep(1.5 * (time.perf_counter() - started))
        return logits

    engine.model.forward = stalling  # type: ignore[method-assign]
