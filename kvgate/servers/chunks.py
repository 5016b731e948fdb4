"""An engine's own records of how long each prefill chunk took."""

import asyncio
import re
from collections.abc import Sequence
from typing import Any

from kvgate.core import MeasurementError
from kvgate.servers.logs import ServerLog
from kvgate.servers.replies import Reply

Chunks = list[tuple[int, float]]
"""Each chunk's tokens and seconds."""

_ITERATION = re.compile(
    r"Iteration\(\d+\): \d+ context requests, (\d+) context tokens, (\d+) generation requests"
    r"[^\n]*?(?:iteration elapsed time: (\S+) ms[^\n]*)?\n"
)
_STEP = re.compile(r"kvgate: a step of (\d+) tokens took (\S+) ms")
_GPU_TIMED = "kvgate: steps are timed on the GPU"
_FLUSH = [100, 101, 102]
_PATIENCE_S = 10.0
_POLL_S = 0.02


class ChunkRecords:
    """Made just before a request, and read after it. This one stands for having none."""

    flush: Sequence[int] = ()
    """A prompt to send before reading, if a record appears only when the engine steps again."""
    by_step_timer = False
    """The times that were read are those of kvgate's hook."""

    @property
    def may_be_waits(self) -> bool:
        """Whether a time may be only the wait for a step that had begun earlier."""
        return False

    def body(self, size: int) -> dict[str, Any]:
        """Return the request fields that set the chunk size, if a request can."""
        return {}

    async def read(self, reply: Reply) -> Chunks:
        return []


class InReply(ChunkRecords):
    """The embedded engine's timers."""

    def body(self, size: int) -> dict[str, Any]:
        return {"kvgate_chunk": size}

    async def read(self, reply: Reply) -> Chunks:
        try:
            return [(int(c["tokens"]), c["ms"] / 1000) for c in reply.body["kvgate"]["chunks"]]
        except (LookupError, TypeError, ValueError):
            return []


class IterationLog(ChunkRecords):
    """vLLM's iteration lines. They name no request, so requests must come one at a time."""

    flush = _FLUSH

    def __init__(self, log: ServerLog) -> None:
        self._log = log
        self._start = log.size

    @property
    def may_be_waits(self) -> bool:
        return _GPU_TIMED not in self._log.read()

    async def read(self, reply: Reply) -> Chunks:
        for _ in range(int(_PATIENCE_S / _POLL_S)):
            text = self._log.read(self._start)
            lines = [line for line in _ITERATION.findall(text) if _is_chunk(line[0])]
            if any(not ms for _, _, ms in lines):
                return []  # vLLM omits the time on Ray, and from 0.35 on CPU
            if sum(int(tokens) for tokens, _, _ in lines) >= (reply.prompt_tokens or 0):
                break
            await asyncio.sleep(_POLL_S)
        if any(int(generating) for _, generating, _ in lines):
            raise MeasurementError("the server decoded another request during a timed chunk.")
        logged = [(int(tokens), _seconds(ms)) for tokens, _, ms in lines]
        # An earlier request's last steps can be printed late, so these are the last of them.
        steps = [(int(n), _seconds(ms)) for n, ms in _STEP.findall(text) if _is_chunk(n)]
        steps = steps[-len(logged) :]
        self.by_step_timer = [n for n, _ in steps] == [n for n, _ in logged]
        if not steps:
            return logged
        return steps if self.by_step_timer else []  # beside the timer, the log's times are waits


def _is_chunk(tokens: str) -> bool:
    return int(tokens) not in (0, len(_FLUSH))


def _seconds(ms: str) -> float:
    try:
        return float(ms) / 1000
    except ValueError:
        return float("nan")
