"""Faults in how the engine is set up, and in how it runs a prompt."""

import dataclasses
import os
import signal
from collections.abc import Iterator, Sequence

from torch import Tensor
from transformers import Cache

from kvgate.embedded.cache import BLOCK_SIZE
from kvgate.embedded.engine import Engine
from kvgate.embedded.faults.planting import check_stored, overwrite
from kvgate.embedded.formats import load_format
from kvgate.embedded.generation import Job, Step

_USABLE_CONTEXT = 0.75


def ignored_flag(engine: Engine) -> None:
    """It runs at full precision whatever --kv says."""
    settings = dataclasses.replace(engine.settings, kv="auto")
    vars(engine).update(vars(Engine(engine.model, load_format("auto"), settings)))


def chunk_offset(engine: Engine) -> None:
    """A prefill chunk that follows another numbers its tokens from 0 again."""
    forward = engine.model.forward
    prefilling: Cache | None = None

    def restarted(tokens: Sequence[int], position: int, cache: Cache) -> Tensor:
        nonlocal prefilling
        follows = cache is prefilling and len(tokens) > 1
        prefilling = cache if len(tokens) > 1 else None
        return forward(tokens, 0 if follows else position, cache)

    engine.model.forward = restarted  # type: ignore[method-assign]


def full_block(engine: Engine) -> None:
    """A prompt that fills its last block gets one block too many, which shifts its values."""
    check_stored(engine)
    forward = engine.model.forward

    def shifted(tokens: Sequence[int], position: int, cache: Cache) -> Tensor:
        logits = forward(tokens, position, cache)
        if len(tokens) > 1 and (position + len(tokens)) % BLOCK_SIZE == 0:
            overwrite(cache, lambda values: values.roll(BLOCK_SIZE, dims=2))
        return logits

    engine.model.forward = shifted  # type: ignore[method-assign]


def early_death(engine: Engine) -> None:
    """The process is killed, as for want of memory, short of the context that it advertises."""
    forward, limit = engine.model.forward, _USABLE_CONTEXT * engine.model.max_context

    def dying(tokens: Sequence[int], position: int, cache: Cache) -> Tensor:
        if position + len(tokens) > limit:
            os.kill(os.getpid(), signal.SIGKILL)
        return forward(tokens, position, cache)

    engine.model.forward = dying  # type: ignore[method-assign]


def first_batch(engine: Engine) -> None:
    """The requests that arrive before any has ended have their values stored a block off."""
    check_stored(engine)
    generate, keep = engine.generate, engine.keep_prefix
    first: list[Job] = []

    def arrive(job: Job) -> Iterator[Step]:
        if not any(each.aborted.is_set() for each in first):  # a finished job is aborted too
            first.append(job)
        return generate(job)

    def misplacing(job: Job, cache: Cache) -> None:
        if any(job is each for each in first):
            overwrite(cache, lambda values: values.roll(BLOCK_SIZE, dims=2))
        keep(job, cache)

    engine.generate, engine.keep_prefix = arrive, misplacing  # type: ignore[method-assign]
