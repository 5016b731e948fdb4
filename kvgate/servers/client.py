"""The one measuring path: requests over the OpenAI protocol, checked before they count."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import httpx2
import tenacity

from kvgate.core import MeasurementError, one_line
from kvgate.servers import bounded, busy
from kvgate.servers.connections import Connections
from kvgate.servers.dialect import Body
from kvgate.servers.endpoint import json_object
from kvgate.servers.events import events
from kvgate.servers.gauges import Gauges, read_gauges
from kvgate.servers.replies import ErrorFrame, Reply, error_message, final_answer
from kvgate.servers.server import Server
from kvgate.servers.wire_clock import TimedContent

# Spelled out because a server fills gaps from the model's own generation config.
GREEDY = {
    "temperature": 0,
    "seed": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
}
COMPLETIONS = "/v1/completions"
_FRAMES_A_TOKEN = 4
_SPARE_FRAMES = 1000
# How engines word it. None has an error code for it.
_NOT_FINITE = re.compile(r"logits are not finite|out of range float values", re.IGNORECASE)
# A refusal may quote its request, so this word counts only in an error of the server's own.
_NAN = re.compile(r"not finite|\bnan\b", re.IGNORECASE)
T = TypeVar("T")


class RequestError(MeasurementError):
    """A request failed. If `hung`, the server may be of no further use; if `refused`, it is well
    and lacks what was asked."""

    def __init__(self, message: str, server: str, *, hung: bool, refused: bool) -> None:
        super().__init__(message)
        self.server = server
        self.hung = hung
        self.refused = refused
        self.is_not_finite = False
        """The server's logits held NaN or infinity."""
        self.is_internal = False
        """The server has said that the fault is its own."""


class Client:
    """Sends requests to one server. Every failure raises."""

    def __init__(self, server: Server, *, may_retry: bool = False) -> None:
        """With `may_retry`, a request that a shared server turns away as busy is sent again."""
        arm = server.arm
        endpoint = server.endpoint
        self.name = arm.key
        self.attestation = server.attestation
        self.known = server.known
        self.arm = arm
        self.chunk_records = server.chunk_records
        self.endpoint = endpoint
        self._censor = server.censor
        self._model = endpoint.model
        self._timeout = arm.request_timeout
        self._extra_body = arm.extra_body
        self._dialect = server.dialect
        self._patience = endpoint.patience if may_retry else 0
        self.retries = 0
        self._headers = {
            "Authorization": f"Bearer {endpoint.key or 'none'}",
            "Content-Type": "application/json",
            "Connection": "keep-alive",
            **bounded.UNCOMPRESSED,
        }
        # Not the openai package: engines pin releases of it that share no way to send raw bytes.
        self._connections = Connections(endpoint)

    async def complete(self, prompt: Sequence[int], max_tokens: int, **body: Any) -> Reply:
        """Continue token ids greedily, and check that the server read exactly those."""
        fields = {"prompt": prompt, "max_tokens": max_tokens} | body
        return await self._send(COMPLETIONS, fields, self._timeout)

    @asynccontextmanager
    async def holding(self, prompt: Sequence[int], max_tokens: int) -> AsyncIterator[None]:
        """Keep a request decoding from its first token on. Leaving cancels it."""
        fields = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, "ignore_eos": True}
        async with AsyncExitStack() as connection:
            async with self.checking(self._timeout):
                request = self.response(COMPLETIONS, *self.on_the_wire(self.body(fields)))
                frames = aiter(events_of(await connection.enter_async_context(request)))
                reply = Reply()
                while not reply.frame_times and (event := await anext(frames, None)):
                    self.read_event(reply, event.data, 0)
            yield

    async def gauges(self) -> Gauges | None:
        """Return what its metrics show of its pool now, if they do."""
        status, text = await asyncio.to_thread(self.endpoint.get, "/metrics", self._timeout)
        return read_gauges(text) if status == 200 else None

    async def chat(
        self, messages: Sequence[Any], max_tokens: int, *, timeout: float = 0, **body: Any
    ) -> Reply:
        """Answer a chat greedily. `timeout` can only lengthen the arm's own."""
        fields = {"messages": messages, "max_tokens": max_tokens} | body
        reply = await self._send("/v1/chat/completions", fields, max(timeout, self._timeout))
        reply.text = final_answer(reply.text)
        return reply

    async def close(self) -> None:
        await self._connections.close()

    def invalid(self, problem: str, *, hung: bool = False, refused: bool = False) -> RequestError:
        message = f"the server for {self.name} {problem}"
        return RequestError(message, self.name, hung=hung, refused=refused)

    def lost(self, error: Exception) -> RequestError:
        cause = one_line(self._censor(str(error)) or type(error).__name__, 300)
        return self.invalid(f"lost the connection ({cause})", hung=True)

    def turned_down(self, status: int, text: str) -> RequestError:
        hint = ". Set KVGATE_API_KEY to its key" if status in (401, 403) else ""
        cause = self._cause(text)
        # vLLM answers 400 when a NaN cannot be written as JSON, though the fault is its own.
        is_not_finite = bool(_NOT_FINITE.search(cause) or (status >= 500 and _NAN.search(cause)))
        if is_not_finite:
            hint = ". Its logits hold NaN or infinity"
        refused = status < 500 and not is_not_finite
        error = self.invalid(f"answered HTTP {status}: {cause}{hint}", refused=refused)
        error.is_not_finite = is_not_finite
        error.is_internal = status == 500
        return error

    async def post(self, route: str, body: dict[str, Any]) -> Any:
        """Return the JSON from one of an engine's own routes, given from the server's root."""
        return await self._try(self._json, route, {"model": self._model} | body, self._timeout)

    async def exchange(self, send: Callable[[str, Body], Awaitable[T]], body: Body) -> T:
        """Check and retry a completion that the caller sends and reads itself."""
        return await self._try(send, COMPLETIONS, body, self._timeout)

    def cached_tokens(self, body: Body, count: int | None) -> int | None:
        return self._dialect.cached_tokens(body, count)

    async def _send(self, route: str, fields: dict[str, Any], timeout: float) -> Reply:
        body = self.body(fields)
        send = self._stream if body.get("stream") else self._whole
        return self.checked(body, await self._try(send, route, body, timeout))

    def body(self, fields: Body) -> Body:
        body = {"model": self._model, **GREEDY, **self._extra_body, **fields}
        if body.get("stream"):
            body["stream_options"] = {"include_usage": True} | body.get("stream_options", {})
        return body

    def on_the_wire(self, body: Body) -> tuple[TimedContent, dict[str, str]]:
        """Return the content and headers ahead, since the clock starts at their first byte."""
        content = json.dumps(self._dialect.body(body), separators=(",", ":"), default=str)
        return TimedContent(content.encode()), self._headers | self._dialect.headers(body)

    def checked(self, body: Body, reply: Reply) -> Reply:
        endings = ["stop", "length"]
        if "tools" in body:
            endings.append("tool_calls")
        if reply.finish not in endings:
            raise self.invalid(f"did not finish its reply (finish_reason is {reply.finish!r})")
        if reply.completion_tokens == 0 and not reply.text and body["max_tokens"]:
            raise self.invalid("sent not even an end token: usage.completion_tokens is 0")
        if "prompt" in body and reply.prompt_tokens != len(body["prompt"]):
            raise self.invalid(
                f"was sent {len(body['prompt'])} prompt tokens, but usage.prompt_tokens is "
                f"{'missing' if reply.prompt_tokens is None else reply.prompt_tokens}"
            )
        reply.cached_tokens = self.cached_tokens(body, reply.cached_tokens)
        reply.text = reply.text.encode(errors="replace").decode()
        return reply

    async def _try(
        self, send: Callable[[str, Body], Awaitable[T]], route: str, body: Body, timeout: float
    ) -> T:
        async def once() -> T:
            async with self.checking(timeout, may_retry=True):
                return await send(route, body)

        if not self._patience:
            return await once()
        try:
            return await tenacity.AsyncRetrying(**busy.policy(self._patience, self._count))(once)
        except busy.Busy as error:
            raise self.invalid(
                f"answered HTTP {error.status}: {error}. It stays busy: lower server.concurrency, "
                "or try later"
            ) from None

    def _count(self) -> None:
        self.retries += 1

    @asynccontextmanager
    async def checking(self, timeout: float, *, may_retry: bool = False) -> AsyncIterator[None]:
        """Turn each way in which a request can fail into a RequestError."""
        try:
            async with asyncio.timeout(timeout):
                yield
        except TimeoutError:
            raise self.invalid(
                f"timed out after {timeout:g} s. If it is only slow, raise server.request_timeout",
                hung=True,
            ) from None
        except busy.Busy as error:
            if may_retry and self._patience:
                raise
            raise self.invalid(f"answered HTTP {error.status}: {error}") from None
        except bounded.TooLong as error:
            raise self.invalid(f"sent {error}. It must honour max_tokens", hung=True) from None
        except httpx2.SSEError as error:
            raise self._malformed(str(error)) from None
        except aiohttp.ClientError as error:
            raise self.lost(error) from None
        except ErrorFrame as error:
            cause = one_line(self._censor(str(error)), 500)
            failure = self.invalid(f"sent an error after HTTP 200: {cause}")
            failure.is_internal = True
            raise failure from None
        except json.JSONDecodeError as error:
            raise self._malformed(error.doc) from None

    @asynccontextmanager
    async def response(
        self, route: str, content: TimedContent, headers: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a successful response, unread. Use it within `checking`. Leaving cancels it."""
        async with self._connections.post(route, content, headers) as response:
            if 200 <= response.status < 300:
                yield response
                return
            text = await _text(response)
        if response.status in busy.BUSY:
            raise busy.Busy(response.status, response.headers, self._cause(text))
        raise self.turned_down(response.status, text)

    async def _json(self, route: str, body: dict[str, Any]) -> Any:
        async with self.response(route, *self.on_the_wire(body)) as response:
            text = await _text(response)
        # Some servers frame an error as an event, though no stream was asked for.
        text = text.strip().removeprefix("data:").partition("\n\ndata:")[0]
        return json.loads(text)

    async def _whole(self, route: str, body: dict[str, Any]) -> Reply:
        return self._read(Reply(), await self._json(route, body))

    async def _stream(self, route: str, body: dict[str, Any]) -> Reply:
        reply = Reply()
        content, headers = self.on_the_wire(body)
        async with self.response(route, content, headers) as response:
            async for event in events_of(response):
                self.read_event(reply, event.data, content.seconds())
                # A token can come as several frames, with a role, its reasoning or its finish.
                if len(reply.frame_times) > _FRAMES_A_TOKEN * body["max_tokens"] + _SPARE_FRAMES:
                    raise self.invalid(
                        f"sent {len(reply.frame_times):,} frames for {body['max_tokens']} tokens, "
                        "and no end. It must honour max_tokens",
                        hung=True,
                    )
        return reply

    def read_event(self, reply: Reply, data: str, seconds: float) -> None:
        if data not in ("", "[DONE]"):
            self._read(reply, json.loads(data), seconds)

    def _read(self, reply: Reply, data: object, seconds: float | None = None) -> Reply:
        try:
            reply.read(data, seconds)
        except TypeError:
            raise self._malformed(json.dumps(data)) from None
        return reply

    def _malformed(self, text: str) -> RequestError:
        return self.invalid(f"sent a malformed reply: {one_line(self._censor(text), 300)!r}")

    def _cause(self, text: str) -> str:
        return one_line(self._censor(error_message(json_object(text) or text)), 500)


def events_of(response: aiohttp.ClientResponse) -> httpx2.EventSource:
    reads = bounded.reads(response.content.iter_any())
    return events(reads, response.headers.get("Content-Type", ""))


async def _text(response: aiohttp.ClientResponse) -> str:
    reads = [data async for data in bounded.reads(response.content.iter_any())]
    return b"".join(reads).decode(errors="replace")


async def together(requests: Iterable[Awaitable[T]]) -> list[T]:
    """Send requests at once. A failure is raised only when all have ended, so none runs on."""
    outcomes = await asyncio.gather(*requests, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes  # type: ignore[return-value]
