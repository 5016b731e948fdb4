"""What passes between the HTTP side and the engine."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Job:
    prompt: Sequence[int]
    max_tokens: int
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: Sequence[str] = ()
    salt: str | None = None
    logprobs: int | None = None
    logprob_token_ids: Sequence[int] | None = None
    forced: Sequence[int] | None = None
    chunk: int | None = None
    echo: bool = False
    """The prompt's tokens come first among the steps, each with its logprobs."""
    aborted: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Chunk:
    tokens: int
    ms: float


@dataclass(frozen=True)
class Ending:
    reason: Literal["stop", "length"]
    completion_tokens: int
    cached_tokens: int
    chunks: Sequence[Chunk]
    cache_bytes: int


@dataclass(frozen=True)
class Step:
    """One generated token. `logprobs` includes that token; only the last step has an `ending`."""

    token: int
    text: str
    logprobs: dict[int, float] | None
    ending: Ending | None
