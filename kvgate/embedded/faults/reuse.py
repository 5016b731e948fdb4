"""Faults in how one request's cache reaches the next."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from transformers import Cache

from kvgate.embedded.cache import BLOCK_SIZE, StoredCache
from kvgate.embedded.engine import Engine
from kvgate.embedded.faults.planting import overwrite, prefix_cache_of
from kvgate.embedded.generation import Job, Step


def no_hits(engine: Engine) -> None:
    """Prefixes are stored under another key than they are looked up by."""
    prefix_cache_of(engine)
    keep = engine.keep_prefix

    def mislaid(job: Job, cache: Cache) -> None:
        keep(replace(job, salt=f"{job.salt}'"), cache)

    engine.keep_prefix = mislaid  # type: ignore[method-assign]


def prefix_collision(engine: Engine) -> None:
    """Prompts of one length are matched by their first block alone."""
    prefixes = prefix_cache_of(engine)
    find = prefixes.find

    def careless(salt: str | None, prompt: Sequence[int]) -> tuple[StoredCache, int] | None:
        opening = list(prompt[:BLOCK_SIZE])
        for entry in prefixes.entries:
            alike = entry.salt == salt and len(entry.tokens) == len(prompt)
            if alike and list(entry.tokens[:BLOCK_SIZE]) == opening:
                return find(salt, entry.tokens)
        return find(salt, prompt)

    prefixes.find = careless  # type: ignore[method-assign]


def mixed_batch(engine: Engine) -> None:
    """A warm request that arrives beside another finds its prefix empty."""
    prefix_cache_of(engine)
    generate, open_cache = engine.generate, engine.open_cache
    latest: Job | None = None
    batched: set[int] = set()

    def arrive(job: Job) -> Iterator[Step]:
        nonlocal latest
        if latest is not None and not latest.aborted.is_set():  # a finished job is aborted too
            batched.add(id(job))
        else:
            batched.clear()
        latest = job
        return generate(job)

    def emptied(job: Job) -> tuple[Cache, int]:
        cache, cached = open_cache(job)
        if cached and id(job) in batched:
            overwrite(cache, torch.zeros_like)
        return cache, cached

    engine.generate, engine.open_cache = arrive, emptied  # type: ignore[method-assign]


def recycled_blocks(engine: Engine) -> None:
    """Once the pool has been used up, each prompt's first block comes back holding NaN."""
    prefix_cache_of(engine)
    keep, unused = engine.keep_prefix, engine.info()["kv_capacity_tokens"]

    def stale(values: torch.Tensor) -> torch.Tensor:
        values[:, :, :BLOCK_SIZE] = torch.nan
        return values

    def recycling(job: Job, cache: Cache) -> None:
        nonlocal unused
        unused -= len(job.prompt)
        if unused < 0:
            overwrite(cache, stale)
        keep(job, cache)

    engine.keep_prefix = recycling  # type: ignore[method-assign]
