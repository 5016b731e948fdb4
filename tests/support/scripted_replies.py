"""The scripted server's replies, whole or streamed, and the faults that they can have."""

import json
import os
import signal
import time

from scripted_writing import as_tool_call, essay


def frames(server, body, fault):
    script, prompt, count = server.script, body["prompt"], body["max_tokens"]
    cached = 16 if fault == "warm" else server.cached_tokens(prompt, body["cache_salt"])
    usage = {
        "prompt_tokens": len(prompt) + (fault == "retokenized"),
        "completion_tokens": count - (fault == "short"),
        "prompt_tokens_details": None if fault == "no_count" else {"cached_tokens": cached},
    }
    yield {"choices": [{"text": ""}], "scripted_ttft": server.ttft(len(prompt))}
    time.sleep(script.get("prefill", 0) * len(prompt) / 100)
    while fault == "endless":
        yield {"choices": [{"text": "x"}]}
    for number in range(1, count + 1):
        if fault == "error_frame":
            yield {"error": {"message": "the kernel faulted"}}
        if fault != "no_finish" or number < count:
            text = "" if script.get("silent") and number > 1 else "x"
            yield {"choices": [{"text": text, "finish_reason": "length" * (number == count)}]}
        time.sleep(script.get("step", 0) * (number < count))
    yield {"choices": [], "usage": usage}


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
        choice = {"message": message, "finish_reason": finish or "stop"}
    else:
        prompt = bytes(body["prompt"]).decode()
        cached = server.cached_tokens(body["prompt"], body.get("cache_salt"))
        choice = {
            "text": (text := server.answer(prompt, cached)),
            "finish_reason": "length",
        }
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(text) + 1}
    usage["prompt_tokens_details"] = {"cached_tokens": 0 if "messages" in body else cached}
    error = {"error": {"message": "the kernel faulted"}}
    if fault == "kill":
        print("RuntimeError: CUDA error: an illegal memory access", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        time.sleep(30)
    good = {"choices": [choice], "usage": usage}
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
