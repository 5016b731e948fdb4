"""A reply that never ends must not fill the memory until its time-out."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx2

from kvgate.core.files import MIB

REPLY_LIMIT = 128 * MIB
UNCOMPRESSED = {"Accept-Encoding": "identity"}
"""The headers by which the bytes that are counted are the bytes that are kept."""


class TooLong(httpx2.HTTPError):
    def __init__(self) -> None:
        super().__init__(f"a reply of over {REPLY_LIMIT // MIB} MiB, which is the limit")


class _Bounded(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._size = 0

    def __iter__(self) -> Iterator[bytes]:
        return map(self._counted, self._stream)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for data in self._stream:
            yield self._counted(data)

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()

    def _counted(self, data: bytes) -> bytes:
        self._size += len(data)
        if self._size > REPLY_LIMIT:
            raise TooLong
        return data


def bound(response: httpx2.Response) -> None:
    """Have reading its body raise TooLong past the limit."""
    response.stream = _Bounded(response.stream)
