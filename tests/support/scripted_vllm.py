"""A scripted stand-in for `vllm serve`, for faults and fast tests.

SCRIPT, a JSON object in the environment, says how it behaves. EVENTS names a file to which it
appends a line when it starts and for each request.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from scripted_engine import ScriptedEngine
from scripted_logprobs import logprobs_reply

CAPACITY = {"auto": 40_000, "bfloat16": 40_000, "fp8": 80_000, "int4_kivi": 140_000}


class Scripted(ThreadingHTTPServer, ScriptedEngine):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, script, port=0, name="model", model=None, kv="auto", events=None):
        super().__init__(("127.0.0.1", port), Handler)
        ScriptedEngine.__init__(self, script)
        self.name, self.model, self.kv, self.events = name, model, kv, events
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []
        self.connections = set()

    def routes(self):
        script = self.script
        kv = script.get("shows_kv", self.kv)
        capacity = script.get("capacity", CAPACITY.get(kv, 100_000))
        block = script.get("block", 16)
        card = {"id": self.name, "root": self.model, "max_model_len": script.get("context")}
        config = {
            "cache_dtype": kv,
            "block_size": block,
            "enable_prefix_caching": script.get("caching", True),
            "kv_cache_size_tokens": capacity,
            "mamba_block_size": None,
        }
        labels = ",".join(f'{k}="{v}"' for k, v in (config | script.get("labels", {})).items())
        return {
            "/health": "",
            "/props": {"build_info": script.get("llamacpp") and "b1"},
            "/version": {"version": script.get("version", "0.0.1")},
            "/v1/models": {"data": [card | script.get("card", {})]},
            "/metrics": "".join(
                f'vllm:cache_config_info{{{labels},engine="{rank}"}} 1.0\n'
                for rank in range(script.get("ranks", 1))
            ),
        }

    def note(self, event, **fields):
        if self.events:
            with Path(self.events).open("a") as file:
                line = {"event": event, "kv": self.kv, "pid": os.getpid(), **fields}
                file.write(json.dumps(line) + "\n")

    def handle_error(self, request, client_address):
        """A client that has its verdict hangs up, at any point of a request."""
        if not isinstance(sys.exception(), ConnectionError | json.JSONDecodeError):
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def send(self, body, status=200):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def refuses_key(self):
        key, given = self.server.script.get("key"), self.headers.get("Authorization")
        if refused := key and given != f"Bearer {key}":
            self.send({"error": f"Unauthorized: {given}"}, 401)
        return refused

    def do_GET(self):
        routes = self.server.routes()
        if self.path not in routes or self.path in self.server.script.get("hides", []):
            self.send({"error": "Not Found"}, 404)
        elif not self.refuses_key():
            self.send(routes[self.path])

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.refuses_key():
            return None
        with server.lock:
            server.connections.add(self.headers["Connection"])
            server.requests.append(None if server.script.get("forgets") else body)
            number = len(server.requests)
            rank = self.headers.get("X-data-parallel-rank", number % server.script.get("ranks", 1))
            server.active += 1
            server.most_active = max(server.most_active, server.active)
        server.note(
            "request",
            active=server.active,
            length=len(body.get("prompt", "")),
            prompt=zlib.crc32(repr(body.get("prompt")).encode()),
        )
        time.sleep(server.script.get("delay", 0))
        with server.lock:
            server.active -= 1
        if server.script.get("ignores_salt"):
            body = body | {"cache_salt": None}
        if body.get("cache_prompt") is False:
            server.forget(body["prompt"])
        # Each data-parallel rank has a cache of its own.
        body = body | {"cache_salt": (body.get("cache_salt"), int(rank))}
        if "sampling_params" in body or "logprobs" in body:
            return self.send(*logprobs_reply(server, body))
        if "messages" not in body:
            server.log_chunks(len(body["prompt"]))
        respond = self.stream if body.get("stream") else self.reply
        return respond(
            body, server.script.get("fault") if number == server.script.get("at") else None
        )

    def stream(self, body, fault):
        script, prompt, count = self.server.script, body["prompt"], body["max_tokens"]
        cached = 16 if fault == "warm" else self.server.cached_tokens(prompt, body["cache_salt"])
        usage = {
            "prompt_tokens": len(prompt) + (fault == "retokenized"),
            "completion_tokens": count - (fault == "short"),
            "prompt_tokens_details": None if fault == "no_count" else {"cached_tokens": cached},
        }
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()

        def frame(data):
            self.wfile.write(f"data: {json.dumps(data)}\n\n".encode())

        self.wfile.write(b": keep-alive\n\n")
        frame({"choices": [{"text": ""}], "scripted_ttft": self.server.ttft(len(prompt))})
        time.sleep(script.get("prefill", 0) * len(prompt) / 100)
        for number in range(1, count + 1):
            if fault == "error_frame":
                frame({"error": {"message": "the kernel faulted"}})
            if fault != "no_finish" or number < count:
                text = "" if script.get("silent") and number > 1 else "x"
                frame({"choices": [{"text": text, "finish_reason": "length" * (number == count)}]})
            time.sleep(script.get("step", 0) * (number < count))
        frame({"choices": [], "usage": usage})
        self.wfile.write(b"data: [DONE]\n\n")

    def reply(self, body, fault):
        if "messages" in body:
            prompt = "".join(message["content"] for message in body["messages"])
            text, finish = self.server.chat(body["messages"]), self.server.script.get("finish")
            message = {"content": text or None, "reasoning": "Let me look."}
            choice = {"message": message, "finish_reason": finish or "stop"}
        else:
            prompt = bytes(body["prompt"]).decode()
            cached = self.server.cached_tokens(body["prompt"], body.get("cache_salt"))
            choice = {
                "text": (text := self.server.answer(prompt, cached)),
                "finish_reason": "length",
            }
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(text)}
        usage["prompt_tokens_details"] = {"cached_tokens": 0 if "messages" in body else cached}
        error = {"error": {"message": "the kernel faulted"}}
        if fault == "kill":
            print("RuntimeError: CUDA error: an illegal memory access", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(30)
        good = {"choices": [choice], "usage": usage}
        faults = {
            "http500": (error, 500),
            "error_body": (error, 200),
            "error_frame": (f"data: {json.dumps(error)}\n\ndata: [DONE]\n\n", 200),
            "garbage": ("<html>gateway</html>", 200),
            "no_finish": (good | {"choices": [choice | {"finish_reason": None}]}, 200),
            "abort": (good | {"choices": [choice | {"finish_reason": "abort"}]}, 200),
            "retokenized": (good | {"usage": {"prompt_tokens": len(prompt) + 1}}, 200),
            "truncated": (good | {"usage": {"prompt_tokens": len(prompt) // 2}}, 200),
            "no_usage": ({"choices": [choice]}, 200),
        }
        self.send(*faults.get(fault, (good, 200)))


def main():
    script = json.loads(os.environ.get("SCRIPT", "{}"))
    if script.get("imports"):
        import vllm  # noqa: F401
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("command", "model", "--port", "--served-model-name", "--kv-cache-dtype"):
        parser.add_argument(name)
    parser.add_argument("--max-num-batched-tokens")
    parser.add_argument("--fault")
    args, others = parser.parse_known_args()
    script |= script.get("planted", {}).get(args.fault, {})
    if unknown := [word for word in others if word in script.get("unknown_flags", [])]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if script.get("runner") == "V1" and "--enable-trace-replay" in others:
        sys.exit("  Value error, trace replay requires Model Runner V2")
    if int(args.max_num_batched_tokens or 8192) < script.get("chunk_floor", 0):
        sys.exit(
            f"AssertionError: In Mamba cache align mode, block_size ({script['chunk_floor']}) "
            f"must be <= max_num_batched_tokens ({args.max_num_batched_tokens})."
        )
    hooks = os.environ.get("KVGATE_HOOKS", "")
    if script.get("cuda") and "time_steps" in hooks:
        script["timed_ms"] = script["true_ms"]
        print("kvgate: steps are timed on the GPU")
    if "force_in" not in hooks and script.get("forces") == "processor":
        del script["forces"]
    if "--max-logprobs" in others:
        script["max_logprobs"] = int(others[others.index("--max-logprobs") + 1])
    print(script.get("log", ""), flush=True)
    if "exit" in script:
        sys.exit(script["exit"])
    server = Scripted(
        script,
        int(args.port),
        script.get("name", args.served_model_name),
        args.model,
        args.kv_cache_dtype,
        os.environ.get("EVENTS"),
    )
    server.chunk = args.max_num_batched_tokens
    if script.get("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sleeper = [sys.executable, "-c", "import time; time.sleep(120)"]
        for own_session in (False, True):
            server.note("child", pid=subprocess.Popen(sleeper, start_new_session=own_session).pid)
    server.note("start", device=os.environ.get("CUDA_VISIBLE_DEVICES"), owner=os.getppid())
    server.serve_forever()


if __name__ == "__main__":
    main()
