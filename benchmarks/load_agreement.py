"""Hold the load gate's client against `vllm bench serve`.

python benchmarks/load_agreement.py VLLM MODEL URL   # one rate, on a running vLLM
python benchmarks/load_agreement.py VLLM MODEL       # many streams, on an instant server

At one rate the gate replays the arrivals that `vllm bench serve` drew, so that the luck of a trace
is no part of their difference. The instant server waits for nothing but the pace of its tokens. A
client sustains a number of streams if it sees that pace to within 20%.
"""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kvgate import Arm, Client, Load, Model
from kvgate.servers.url import UrlServer

RATE, REQUESTS, LENGTH, TOKENS = 3.0, 48, 2048, 64
PACE_S, PACED_TOKENS, SLACK = 0.01, 200, 1.2
STREAMS = (64, 128, 256, 512, 1024, 2048)


def theirs(vllm, model, url, length, tokens, *flags):
    with tempfile.TemporaryDirectory() as folder:
        words = f"""--model {model} --base-url {url} --dataset-name random --ignore-eos
            --random-input-len {length} --random-output-len {tokens} --temperature 0
            --seed {time.time_ns() % 2**31} --save-result --save-detailed --result-dir {folder}
            --result-filename theirs.json"""
        command = [vllm, "bench", "serve", *words.split(), *map(str, flags)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "theirs.json").read_text())


def ours(model, url, length, tokens, arrivals):
    table = {"lengths": [length], "tokens": tokens, "requests": len(arrivals), "rates": [RATE]}
    settings = Load.Settings(**table, threshold=0.1, ttft_limit=60, gap_limit=60)
    (cell,) = Load.cells(settings, Model(model))
    cell.arrivals = lambda index: arrivals
    server = UrlServer(Arm(name="auto", kv="auto", reference="auto"), url, Model(model))

    async def ask():
        client = Client(server)
        try:
            return (await cell.ask(client, cell.item(0), None)).metrics
        finally:
            await client.close()

    return asyncio.run(ask())


def agree(vllm, model, url):
    ours(model, url, LENGTH, TOKENS, [0.0] * 4)  # it warms the server up
    flags = "--request-rate", RATE, "--num-prompts", REQUESTS
    bench = theirs(vllm, model, url, LENGTH, TOKENS, *flags)
    sent = sorted(bench["start_times"])
    ends = zip(bench["start_times"], bench["ttfts"], bench["itls"], strict=True)
    began = max(start + ttft + sum(gaps) for start, ttft, gaps in ends) - bench["duration"]
    gate = ours(model, url, LENGTH, TOKENS, [at - began for at in sent])
    print(f"its prompts had {bench['total_input_tokens'] / REQUESTS:.0f} tokens, and ours {LENGTH}")
    for name, mine, other in (
        ("tokens a second", gate["throughput"], bench["output_throughput"]),
        ("median TTFT, ms", 1000 * gate["median TTFT"], bench["median_ttft_ms"]),
        ("time per token, ms", 1000 * gate["time per token"], bench["median_tpot_ms"]),
    ):
        print(f"{name}: kvgate {mine:.2f}, vllm bench serve {other:.2f}, {mine / other - 1:+.1%}")


def sustain(vllm, model, url):
    limit = SLACK * PACE_S * PACED_TOKENS
    for count in STREAMS:
        flags = "--num-prompts", count, "--max-concurrency", count
        other = theirs(vllm, model, url, 32, PACED_TOKENS, *flags)["duration"]
        mine = ours(model, url, 32, PACED_TOKENS, [0.0] * count)
        print(
            f"{count} streams, {limit:.1f} s allowed: kvgate {mine['seconds']:.2f} s "
            f"({mine['client busy']:.0%} busy), vllm bench serve {other:.2f} s",
            flush=True,
        )
        if min(mine["seconds"], other) > limit:
            return


class Instant(asyncio.Protocol):
    """One timer writes a token to every stream, so that the server costs less than a client."""

    streams = {}
    buffer = b""

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        self.streams.pop(self, None)

    def data_received(self, data):
        self.buffer += data
        head, _, body = self.buffer.partition(b"\r\n\r\n")
        if head.startswith(b"GET"):
            self.buffer = b""
            self.transport.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        elif body.endswith(b"}"):
            self.buffer = b""
            self.streams[self] = json.loads(body).get("max_tokens", 1)
            self.transport.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")


def chunk(data):
    event = f"data: {json.dumps(data)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


async def serve():
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    await asyncio.get_running_loop().create_server(Instant, sock=listener, backlog=4096)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    token = chunk({"choices": [{"text": "x", "finish_reason": None}]})
    usage = {"prompt_tokens": 32, "completion_tokens": PACED_TOKENS}
    end = chunk({"choices": [{"text": "x", "finish_reason": "length"}]})
    end += chunk({"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": 0}}})
    due = time.perf_counter()
    while True:
        due = max(due + PACE_S, time.perf_counter() - PACE_S)
        await asyncio.sleep(due - time.perf_counter())
        for stream, left in list(Instant.streams.items()):
            Instant.streams[stream] -= 1
            stream.transport.write(token if left > 1 else end + b"0\r\n\r\n")
            if left <= 1:
                del Instant.streams[stream]


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        asyncio.run(serve())
    elif len(sys.argv) == 4:
        agree(*sys.argv[1:])
    else:
        with subprocess.Popen([sys.executable, __file__, "--serve"], stdout=subprocess.PIPE) as own:
            try:
                sustain(*sys.argv[1:], own.stdout.readline().decode().strip())
            finally:
                own.kill()
