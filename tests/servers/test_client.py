"""What the client does on the wire, against a server that each test writes."""

import asyncio
import json
import time
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kvgate.profiles.schema import Arm
from kvgate.servers import Client, RequestError, connections, load_player
from kvgate.servers.dialect import Dialect
from kvgate.servers.endpoint import Endpoint

USAGE = {"prompt_tokens": 1, "completion_tokens": 1}
REPLY = {"choices": [{"text": "é", "finish_reason": "length"}], "usage": USAGE}
EVENT = f"data: {json.dumps(REPLY, ensure_ascii=False)}\r\n\r\n".encode()


async def whole(client):
    return await client.complete([1], 1)


async def streamed(client):
    return await client.complete([1], 1, stream=True)


async def traced(client):
    trace = await load_player.play(client, [{"prompt": [1], "max_tokens": 1}], [0], 1)
    return trace.replies[0]


def client_of(url):
    server = SimpleNamespace(
        arm=Arm(name="auto", kv="auto", reference="auto"),
        endpoint=Endpoint(url, "model"),
        dialect=Dialect(),
        censor=str,
        attestation=None,
        known=set(),
        chunk_records=None,
    )
    return Client(server)


def ask(handler, send):
    async def asked():
        async with RawTestServer(handler) as server:
            client = client_of(f"http://127.0.0.1:{server.port}")
            try:
                return await send(client)
            finally:
                await client.close()

    return asyncio.run(asked())


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


@pytest.mark.parametrize("send", [whole, streamed, traced])
def test_a_redirect_is_not_followed(send):
    async def redirect(request):
        return web.Response(status=307, headers={"Location": "/elsewhere"})

    with pytest.raises(RequestError, match="answered HTTP 307"):
        ask(redirect, send)


@pytest.mark.parametrize(
    ("status", "words", "is_not_finite"),
    [
        (400, "Out of range float values are not JSON compliant: nan", True),
        (400, "The model's logits are not finite, so they have no logprobs.", True),
        (500, "probability tensor contains either inf, nan or element < 0", True),
        (400, "Invalid input: 'How do I drop NaN rows in pandas?'", False),
    ],
)
def test_nan_logits_are_told_from_a_refusal(status, words, is_not_finite):
    async def turn_down(request):
        return web.json_response({"error": {"message": words}}, status=status)

    with pytest.raises(RequestError) as raised:
        ask(turn_down, whole)
    assert (raised.value.is_not_finite, raised.value.refused) == (is_not_finite, not is_not_finite)


@pytest.mark.parametrize("send", [streamed, traced])
def test_an_event_may_be_cut_anywhere(send):
    async def byte_by_byte(request):
        response = await open_stream(request)
        for byte in EVENT:
            await response.write(bytes([byte]))
            await asyncio.sleep(0.001)
        return response

    reply = ask(byte_by_byte, send)
    assert reply.text == "é"
    assert reply.token_times[0] >= 0.001 * (len(EVENT) - 2)


@pytest.mark.parametrize("send", [whole, streamed, traced])
def test_a_reply_that_breaks_off_is_an_error(send):
    async def break_off(request):
        response = await open_stream(request)
        await response.write(EVENT)
        request.transport.close()
        return response

    with pytest.raises(RequestError, match="lost the connection"):
        ask(break_off, send)


def test_a_whole_reply_is_no_stream():
    async def answer(request):
        return web.json_response(REPLY)

    with pytest.raises(RequestError, match=r"malformed reply.*got 'application/json'"):
        ask(answer, streamed)


def test_frames_of_one_read_have_its_time_however_slowly_they_are_parsed(monkeypatch):
    async def answer(request):
        return web.Response(body=EVENT * 2, content_type="text/event-stream")

    read_event = Client.read_event

    def read_slowly(*args):
        time.sleep(0.01)
        read_event(*args)

    monkeypatch.setattr(Client, "read_event", read_slowly)
    first, second = ask(answer, streamed).frame_times
    assert first == second


def test_leaving_a_held_request_hangs_up():
    hung_up = asyncio.Event()

    async def decode_for_ever(request):
        response = await open_stream(request)
        await response.write(EVENT)
        try:
            await asyncio.Event().wait()
        finally:
            hung_up.set()

    async def hold(client):
        async with client.holding([1], 99):
            await asyncio.sleep(0.02)
            assert not hung_up.is_set()
        await asyncio.wait_for(hung_up.wait(), 30)

    ask(decode_for_ever, hold)


@pytest.mark.parametrize("is_loopback", [True, False])
def test_a_proxy_is_used_except_on_loopback(monkeypatch, is_loopback):
    """The server is its own proxy. A request to a proxy names the whole URL."""
    targets = []

    async def answer(request):
        targets.append(request.raw_path)
        return web.json_response(REPLY)

    async def send(direct):
        url = direct.endpoint.url
        monkeypatch.setenv("http_proxy", url)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setattr(Endpoint, "is_loopback", is_loopback)
        client = client_of(url)
        await whole(client)
        await client.close()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert connections._proxy_for(url) is None

    ask(answer, send)
    assert [target.startswith("/") for target in targets] == [is_loopback]
