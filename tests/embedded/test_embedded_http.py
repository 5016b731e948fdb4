import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest
from aiohttp.test_utils import TestServer

from kvgate.embedded.detokenizer import Detokenizer
from kvgate.embedded.routes import make_app
from kvgate.embedded.settings import DEFAULT_MODEL

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


class Served:
    def __init__(self, engine, port):
        self.engine, self.port = engine, port

    @contextmanager
    def open(self, path, body=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data)
        with connection.getresponse() as response:
            yield response
        connection.close()

    def json(self, path, body=None, status=200):
        with self.open(path, body) as response:
            assert response.status == status
            return json.load(response)

    def frames(self, path, body):
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        with self.open(path, body) as response:
            *frames, done = response.read().decode().strip().split("\n\n")
        assert done == "data: [DONE]"
        return [json.loads(frame.removeprefix("data: ")) for frame in frames]


@contextmanager
def serving(engine):
    loop = asyncio.new_event_loop()
    with ThreadPoolExecutor(1) as worker:
        server = TestServer(make_app(engine, worker), host="127.0.0.1")
        loop.run_until_complete(server.start_server())
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        yield Served(engine, server.port)
        asyncio.run_coroutine_threadsafe(server.close(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(scope="module")
def tiny(make_engine):
    with serving(make_engine("int4_kivi", chunk=128)) as served:
        yield served


@pytest.fixture(scope="module")
def real(make_engine):
    with serving(make_engine("int4_kivi", model=DEFAULT_MODEL, random_weights=False)) as served:
        yield served


def test_the_server_describes_itself(tiny, tiny_dir):
    [card] = tiny.json("/v1/models")["data"]
    assert (card["id"], card["root"], card["max_model_len"]) == ("tiny", tiny_dir, 2048)
    info = tiny.json("/kvgate/info")
    assert info.pop("backend").endswith("/sdpa")
    assert info == {
        "version": tiny.json("/version")["version"],
        "model": tiny_dir,
        "kv_dtype": "int4_kivi",
        "dtype": "float32",
        "device": "cpu",
        "bytes_per_token": 160,
        "kv_capacity_tokens": 512 * 2**20 // 160,
        "block_size": 32,
        "prefix_caching": True,
        "chunk": 128,
        "max_context": 2048,
        "random_weights": True,
    }


def test_a_stream_has_a_frame_a_token_and_equals_the_whole_reply(tiny, prompt):
    body = {"prompt": prompt(200), "max_tokens": 5, "ignore_eos": True, "return_token_ids": True}
    whole = tiny.json(COMPLETIONS, {**body, "cache_salt": "whole"})
    *frames, last = tiny.frames(COMPLETIONS, {**body, "cache_salt": "stream"})
    choices = [frame["choices"][0] for frame in frames]
    assert [choice["token_ids"] for choice in choices] == [
        [token] for token in whole["choices"][0]["token_ids"]
    ]
    assert "".join(choice["text"] for choice in choices) == whole["choices"][0]["text"]
    assert [choice["finish_reason"] for choice in choices] == [None] * 4 + ["length"]
    assert last["choices"] == []
    assert last["usage"] == whole["usage"]
    assert whole["usage"] == {
        "prompt_tokens": 200,
        "completion_tokens": 5,
        "total_tokens": 205,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    assert [chunk["tokens"] for chunk in last["kvgate"]["chunks"]] == [128, 72]
    assert last["kvgate"]["cache_bytes"] == 96 * 160 + 108 * 1024


def test_forced_decode_reports_the_asked_logprobs(tiny):
    body = {
        "prompt": [5, 6],
        "kvgate_forced_token_ids": [2, *range(100, 119)],
        "logprobs": 3,
        "return_tokens_as_token_ids": True,
    }
    table = tiny.json(COMPLETIONS, body)["choices"][0]["logprobs"]
    assert table["tokens"] == [f"token_id:{token}" for token in body["kvgate_forced_token_ids"]]
    assert {len(row) for row in table["top_logprobs"]} <= {3, 4}
    chosen = tiny.json(COMPLETIONS, {**body, "logprob_token_ids": [9]})["choices"][0]["logprobs"]
    assert list(chosen["top_logprobs"][0]) == ["token_id:2", "token_id:9"]
    assert chosen["token_logprobs"] == table["token_logprobs"]


def test_echo_gives_the_logprobs_that_decoding_the_same_tokens_would(tiny, prompt):
    tokens = prompt(40)
    body = {"prompt": [tokens], "echo": True, "logprobs": 1, "max_tokens": 1, "kvgate_chunk": 16}
    echoed = tiny.json(COMPLETIONS, body)["choices"][0]["logprobs"]["token_logprobs"]
    body = {"prompt": tokens[:1], "kvgate_forced_token_ids": tokens[1:], "logprobs": 1}
    decoded = tiny.json(COMPLETIONS, body)["choices"][0]["logprobs"]["token_logprobs"]
    assert (len(echoed), echoed[0]) == (41, None)
    assert echoed[1:-1] == pytest.approx(decoded, abs=1e-3)


def test_a_stop_string_across_tokens_is_never_sent(tiny):
    body = {"prompt": [5], "kvgate_forced_token_ids": [10, 11, 12, 13], "stop": "1><12"}
    choices = [frame["choices"][0] for frame in tiny.frames(COMPLETIONS, body)[:-1]]
    assert [choice["text"] for choice in choices] == ["<10>", "<1", ""]
    assert choices[-1]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "other"}, 404, "does not exist"),
        ({"prompt": [5] * 2040, "max_tokens": 9}, 400, "maximum context length"),
        ({"prompt": [5] * 700_000}, 400, "maximum context length"),
        ({"prompt": [256]}, 400, "out of vocabulary"),
        ({"prompt": [-1]}, 400, "out of vocabulary"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": [[5], [6]]}, 400, "prompt"),
        ({"prompt": "text"}, 400, "no tokenizer"),
        ({"kvgate_forced_token_ids": [999]}, 400, "out of vocabulary"),
        ({"logprob_token_ids": [5]}, 400, "needs logprobs"),
        ({"logprobs": 257}, 400, "at most 256"),
        ({"temperature": 0.7}, 400, "temperature"),
        ({"n": 2}, 400, "greedy"),
        ({"prompt_logprobs": 0}, 400, "prompt_logprobs"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"min_tokens": 17}, 400, "min_tokens"),
    ],
)
def test_bad_requests_are_refused(tiny, change, status, words):
    error = tiny.json(COMPLETIONS, {"prompt": [5], **change}, status)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["code"] == status
    assert words in error["message"]


@pytest.mark.parametrize("raw", [b"{", b"[]", b"\xff", b"{}"])
def test_malformed_bodies_are_refused(tiny, raw):
    assert tiny.json(COMPLETIONS, raw, 400)["error"]["type"] == "BadRequestError"


def on_decode(monkeypatch, served, action):
    forward = served.engine.model.forward

    def hooked(tokens, position, cache):
        if position:
            action()
        return forward(tokens, position, cache)

    monkeypatch.setattr(served.engine.model, "forward", hooked)


def test_an_engine_exception_is_a_500_or_an_error_frame(tiny, monkeypatch):
    on_decode(monkeypatch, tiny, lambda: 1 / 0)
    body = {"prompt": [5], "ignore_eos": True}
    assert "ZeroDivisionError" in tiny.json(COMPLETIONS, body, 500)["error"]["message"]
    first, second = tiny.frames(COMPLETIONS, body)
    assert (first["choices"][0]["finish_reason"], second["error"]["code"]) == (None, 500)


def test_the_first_token_is_sent_at_once_and_a_disconnect_aborts(tiny, monkeypatch):
    received, steps = threading.Event(), []
    on_decode(monkeypatch, tiny, lambda: steps.append(received.wait(10)))
    body = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with tiny.open(COMPLETIONS, body) as response:
        assert response.readline().startswith(b"data: ")
    received.set()
    tiny.json(COMPLETIONS, {"prompt": [5], "max_tokens": 1})
    assert all(steps)
    assert len(steps) < 1000


def test_the_real_model_recalls_from_packed_tokens_over_chat(real):
    filler = "The grass is green and the sky is blue. " * 14
    messages = [
        {"role": "user", "content": f"The secret code is 7341. {filler}What is the secret code?"},
        {"role": "assistant", "content": "The secret code is 7"},
    ]
    body = {
        "messages": messages,
        "add_generation_prompt": False,
        "continue_final_message": True,
        "max_completion_tokens": 8,
        "stop": ["."],
    }
    assert real.json(CHAT, body)["choices"][0]["message"]["content"] == "341"
    *frames, last = real.frames(CHAT, body)
    assert "".join(frame["choices"][0]["delta"]["content"] for frame in frames) == "341"
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] > 128
    real.json(CHAT, {**body, "add_generation_prompt": True}, 400)


def test_text_prompts_work_and_no_half_character_is_sent(real):
    reply = real.json(COMPLETIONS, {"prompt": "One, two, three,", "max_tokens": 1, "logprobs": 1})
    assert reply["choices"][0]["logprobs"]["tokens"] == [reply["choices"][0]["text"]] == [" four"]
    tokenizer, text = real.engine.model.tokenizer, " naïve 🦜 漢字"
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("Say"), [])
    assert "".join(map(detokenizer.push, tokenizer.encode(text))) == text
