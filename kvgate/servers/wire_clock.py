"""Time a request at its socket, so that the client library's own work is not measured."""

import time
from contextvars import ContextVar
from typing import Any

import httpx2

# A connection is written and read in the task of the request that holds it.
_SENT_AT: ContextVar[float] = ContextVar("sent_at")
_READ_AT: ContextVar[float | None] = ContextVar("read_at")


async def watch(request: httpx2.Request) -> None:
    """The request hook of an httpx2 client."""
    _SENT_AT.set(time.perf_counter())
    _READ_AT.set(None)
    request.extensions["trace"] = _trace


def seconds() -> float:
    """Return the time from this task's request going out to its latest bytes coming in."""
    return (_READ_AT.get() or time.perf_counter()) - _SENT_AT.get()


async def _trace(event: str, info: dict[str, Any]) -> None:
    if event.endswith("send_request_headers.started"):
        _SENT_AT.set(time.perf_counter())
    elif event.endswith(("connect_tcp.complete", "start_tls.complete")):
        stream = info["return_value"]
        read = stream.read

        async def stamped(*args: Any, **kwargs: Any) -> Any:
            data = await read(*args, **kwargs)
            _READ_AT.set(time.perf_counter())
            return data

        stream.read = stamped
