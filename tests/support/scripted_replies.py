"""The scripted server's replies, whole or streamed, and the faults that they can have."""

import json
import os
import signal
import time
from contextlib import closing

from scripted_writing import as_tool_call, essay

_SCRIPTED_STEP_S = 0.001


def frames(server, body, fault):
    """A request from `scripted_clock` is told each frame's time. Any other waits for it."""
    clock = body.get("scripted_clock")
    seconds = server.ttft(len(body["prompt"]))
    with closing(_frames_and_waits(server, body, fault)) as parts:
        for part in parts:
            if isinstance(part, dict):
                yield part | {"scripted_seconds": seconds} if clock else part
            elif clock:
                seconds += part
            elif part:
                time.sleep(part)


def _frames_and_waits(server, body, fault):
    script, prompt, count = server.script, body["prompt"], body["max_tokens"]
    clock = body.get("scripted_clock")
    cached = 16 if fault == "warm" else server.cached_tokens(prompt, body["cache_salt"])
    if "from" in body.get("kv_transfer_params", {}):
        cached = len(prompt)
    usage = {
        "prompt_tokens": len(prompt) + (fault == "retokenized"),
        "completion_tokens": count - (fault == "short"),
        "prompt_tokens_details": None if fault == "no_count" else {"cached_tokens": cached},
    }
    yield {"choices": [{"text": ""}]}
    ageing = 1 + script.get("ages", 0) * len(server.requests)
    computed = len(prompt) - (cached or 0) * script.get("quick_hits", 0)
    yield script.get("prefill", 0) * computed / 100 * ageing * script.get("luck", 1)
    yield script.get("load", 0) * server.from_tier
    if server.luck.random() < script.get("stalls", 0):
        yield 0.3
    while fault == "endless":
        yield {"choices": [{"text": "x"}]}
    step = script.get("step", _SCRIPTED_STEP_S if clock else 0)
    if clock and script.get("paged"):
        seats = server.pool.fill(clock["in_flight"], len(prompt) + count)
        yield clock["place"] // seats * step * count
    with server.pool.seat(len(prompt) * script.get("paged", False)) as seat:
        for number in range(1, count + 1):
            if fault == "error_frame":
                yield {"error": {"message": "the kernel faulted"}}
            is_due = number % script.get("joins", 1) == script.get("joins_at", 0) or number == count
            if is_due and (fault != "no_finish" or number < count):
                text = "" if script.get("silent") and number > 1 else "x"
                frame = {"choices": [{"text": text, "finish_reason": "length" * (number == count)}]}
                is_counted = body["stream_options"].get("continuous_usage_stats")
                yield frame | (
                    {"usage": usage | {"completion_tokens": number}} if is_counted else {}
                )
            if number < count:
                yield step
                server.pool.grow(seat)
                running = clock["in_flight"] if clock else len(server.pool.running)
                yield script.get("stall", 0) * (number == 3)
                yield script.get("crowding", 0) * (running - 1)
    yield {"choices": [], "usage": usage}


def _decoded(server, body, prompt, cached):
    """Return the text and the count of a reply that may be forced, and may be preempted."""
    script = server.script
    asked = body.get("vllm_xargs", {}).get("kvgate_forced", "") * bool(script.get("forces"))
    forced = bytes(map(int, asked.split(",")[1:])).decode()
    count = body["max_tokens"] if body.get("ignore_eos") else 0
    with server.pool.seat(len(prompt) * script.get("paged", False)) as seat:
        for _ in range(count):
            server.pool.step(seat)
        text = server.answer(prompt + forced, cached)
    if seat.preempted and script.get("breaks") == "ends_early":
        count //= 2
    if {"resumed": seat.preempted, "crowded": seat.crowded}.get(script.get("breaks")):
        text = " !!!"
    return forced + text, count or len(text) + 1


def whole_reply(server, body, fault):
    if "messages" in body:
        prompt = "".join(message["content"] for message in body["messages"])
        text, finish = server.chat(body["messages"]), server.script.get("finish")
        message = {"content": text or None, "reasoning": "Let me look."}
        if prompt.startswith("Write a long essay"):
            text = essay(server.script, prompt, body["max_tokens"])
            message, finish = {"content": text}, "length" * (len(text) == body["max_tokens"])
        if "tools" in body:
            message, finish = as_tool_call(server.script, text)
        count = len(text) + 1
        choice = {"message": message, "finish_reason": finish or "stop"}
    else:
        prompt = bytes(body["prompt"]).decode()
        cached = server.cached_tokens(body["prompt"], body.get("cache_salt"))
        text, count = _decoded(server, body, prompt, cached)
        choice = {"text": text, "finish_reason": "length"}
        if "logprobs" in body and not server.script.get("no_logprobs"):
            lead = 0.1 if server.is_unsure(prompt) else 5
            tops = [{token: -0.5, "other": -0.5 - lead} for token in text]
            choice["logprobs"] = {"tokens": list(text), "top_logprobs": tops}
    usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
    usage["prompt_tokens_details"] = {"cached_tokens": 0 if "messages" in body else cached}
    error = {"error": {"message": "the kernel faulted"}}
    if fault == "kill":
        print("RuntimeError: CUDA error: an illegal memory access", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "oom":
        print("torch.OutOfMemoryError: CUDA out of memory", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        time.sleep(30)
    good = {"choices": [choice], "usage": usage}
    if "kv_transfer_params" in body:
        good["kv_transfer_params"] = {"from": "here"}
    silence = {"text": "", "message": {"content": None}, "finish_reason": "stop"}
    faults = {
        "http500": (error, 500),
        "error_body": (error, 200),
        "error_frame": (f"data: {json.dumps(error)}\n\ndata: [DONE]\n\n", 200),
        "garbage": ("<html>gateway</html>", 200),
        "no_finish": (good | {"choices": [choice | {"finish_reason": None}]}, 200),
        "abort": (good | {"choices": [choice | {"finish_reason": "abort"}]}, 200),
        "retokenized": (good | {"usage": {"prompt_tokens": len(prompt) + 1}}, 200),
        "truncated": (good | {"usage": {"prompt_tokens": len(prompt) // 2}}, 200),
        "mute": ({"choices": [choice | silence], "usage": usage | {"completion_tokens": 0}}, 200),
        "no_usage": ({"choices": [choice]}, 200),
    }
    return faults.get(fault, (good, 200))
