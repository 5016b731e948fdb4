"""Faults that show only in what a reply says, once it is well under way."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import Cache

from kvgate.core import InputError
from kvgate.embedded.engine import Engine
from kvgate.embedded.generation import Job, Step

_LATE = 72
_LOOP_FROM = 24
_LOOP_LENGTH = 12


def _on_decode(engine: Engine, change: Callable[[Job, int, Callable[[], Tensor]], Tensor]) -> None:
    """`change` gets the job, the tokens that it has decoded, and the healthy step."""
    generate, forward = engine.generate, engine.model.forward
    current: Job

    def noting(job: Job) -> Iterator[Step]:
        nonlocal current
        current = job
        yield from generate(job)

    def changed(tokens: Sequence[int], position: int, cache: Cache) -> Tensor:
        decoded = position - len(current.prompt) + 1
        if decoded < 1:
            return forward(tokens, position, cache)
        return change(current, decoded, lambda: forward(tokens, position, cache))

    engine.generate = noting  # type: ignore[method-assign]
    engine.model.forward = changed  # type: ignore[method-assign]


def late_garbage(engine: Engine) -> None:
    """Late in a reply, a step reads memory that was never written."""

    def noise(job: Job, decoded: int, step: Callable[[], Tensor]) -> Tensor:
        if decoded <= _LATE:
            return step()
        seeded = torch.Generator().manual_seed(sum(job.prompt) + decoded)
        return torch.randn(engine.model.vocab_size, generator=seeded)

    _on_decode(engine, noise)


def half_loop(engine: Engine) -> None:
    """On half of the prompts the cache stops growing, and the last steps come round again."""
    recent = deque[Tensor](maxlen=_LOOP_LENGTH)

    def stale(job: Job, decoded: int, step: Callable[[], Tensor]) -> Tensor:
        is_stuck = decoded > _LOOP_FROM and sum(job.prompt) % 2 == 0
        recent.append(recent[0] if is_stuck else step())
        return recent[-1]

    _on_decode(engine, stale)


def open_calls(engine: Engine) -> None:
    """A token that closes a JSON object is never decoded, so no tool call can be parsed."""
    if engine.model.tokenizer is None:
        raise InputError("This fault needs a model with a tokenizer.")
    closing = [n for text, n in engine.model.tokenizer.get_vocab().items() if "}" in text]
    tokens = torch.tensor(closing, dtype=torch.long, device=engine.model.device)
    _on_decode(engine, lambda job, decoded, step: step().index_fill(0, tokens, -1e4))
